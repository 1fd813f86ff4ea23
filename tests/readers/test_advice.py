"""Every piece of advice in an import's refusal is followed here, and must give the right data.

A row has a part of the message, the call that is refused, and each way out that it offers:
- a string is an option that the message spells out, and is copied from it;
- a dict has options whose names the message gives, with values that the user knows;
- a function mends the files as the message says, and gives any options that change with them.
"""

import json
import re
from pathlib import Path

import nibabel
import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.ndimage

import hpcpm
from hpcpm import InputError
from hpcpm.readers.matrices import atlases
from tests.readers.matrices.writers import conn_variables, relmat
from tests.readers.samples import (
    EDGES,
    IDS,
    NODE_NAMES,
    STAGES,
    R,
    Z,
    time_series,
    trials,
    with_diagonal,
    write_each,
)

pytestmark = pytest.mark.usefixtures("client")
HERE = Path()
AGES = [21, 34, 19, 45, 28, 33, 60]
PEOPLE = pd.DataFrame({"id": IDS, "age": AGES})


def follow(call, is_right, cause, refused, way_out):
    options = refused()
    with pytest.raises(InputError, match=cause) as refusal:
        call(**options)
    message = str(refusal.value)
    if isinstance(way_out, str):
        assert way_out in message
        changes = eval(f"dict({way_out})")
    elif isinstance(way_out, dict):
        assert all(re.search(rf"\b{name}\b", message) for name in way_out)
        changes = way_out
    else:
        changes = way_out()
    if not isinstance(changes, tuple):
        changes = call, options | changes
    is_right(changes[0](**changes[1]))


def each_way_out(rows):
    cases = [
        pytest.param(cause, refused, way_out, id=f"{cause}-{number}")
        for cause, refused, *ways_out in rows
        for number, way_out in enumerate(ways_out)
    ]
    return pytest.mark.parametrize(("cause", "refused", "way_out"), cases)


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def given(**options):
    return lambda: options


def files(name, arrays, write=None, ids=IDS, **options):
    return lambda: {"source": write_each(HERE, name, arrays[: len(ids)], write, ids), **options}


def text(option, name, content, **options):
    def write():
        Path(name).write_text(content)
        return {option: name, **options}

    return write


def both(*steps):
    return lambda: {name: value for step in steps for name, value in step().items()}


def removing(pattern, **options):
    def remove():
        for file in HERE.glob(pattern):
            file.unlink()
        return options

    return remove


# Connectomes, and their tables


def stack(**options):
    return given(source=R, ids=IDS, **options)


def table(content, name="t.csv", **options):
    return both(stack(**options), text("phenotypes", name, content))


def rows_of(form):
    return "".join(form.format(*row) + "\n" for row in zip(IDS, AGES, strict=True))


def conn(condition, numbers=range(1, 8), **options):
    name = f"resultsROI_Subject{{:03}}_Condition{condition:03}.mat"
    matrices = map(conn_variables, with_diagonal(Z, np.nan))
    return files(name, list(matrices), scipy.io.savemat, list(numbers), **options)


def vectors(frame, **options):
    return text("source", "all.csv", frame.to_csv(index=False), edge_order="upper", **options)


def visits(column):
    later = PEOPLE.assign(age=PEOPLE["age"] + 2)
    return pd.concat([PEOPLE.assign(**{column: "a"}), later.assign(**{column: "b"})])


def in_mat(path, matrix):
    scipy.io.savemat(path, {"fc": matrix, "p": matrix**2})


def as_netcc(path, matrix):
    np.savetxt(path, matrix, header="\t".join(NODE_NAMES) + "\n# PC", comments="")


def as_struct():
    scipy.io.savemat("t.mat", {"people": {"id": np.array(IDS, object), "age": AGES}})
    return {"phenotypes": "t.mat"}


def as_scalar():
    scipy.io.savemat("t.mat", {"people": 1})
    return {"phenotypes": "t.mat"}


SIDED = [f"{side}_{name}" for side in "LR" for name in NODE_NAMES[:6]]
ATLAS = pd.DataFrame({"name": NODE_NAMES, "side": list("RRRRRRLLLLLL")})
BIDS = "{}_task-rest_relmat.tsv"
TWO_TASKS = both(files(BIDS, R), files(BIDS.replace("rest", "nback"), R[::-1] ** 3))
NAMED_EDGES = pd.DataFrame(EDGES).add_prefix("e")
BY_COLUMN = np.resize(EDGES, (70, 66)) + np.arange(70)[:, None] // 7 / 10

CONNECTOMES = [
    (
        "`ids` is for a stack",
        both(files("{}.npy", R), given(ids=IDS)),
        given(ids=None, id_pattern=r"sub-\d+"),
    ),
    (
        "is on both",
        both(files("{}_run-1.npy", R), files("{}_run-2.npy", R[::-1] ** 3, ids=IDS[:1])),
        removing("*run-2*"),
    ),
    (
        "is on both",
        both(files("{}_run-1.npy", Z + Z**2), files("{}_run-2.npy", Z - Z**2, measure="z")),
        "average_runs=True",
    ),
    ("same connectome", both(files("{}.npy", R), files("{}.npy", R, ids=["x"])), removing("x*")),
    (
        "who is who",
        table("id\n" + rows_of("{}").replace("sub-002", "02\n2")),
        table("id\n" + rows_of("{}")),
    ),
    ("differ in their task", TWO_TASKS, "entities={'task': 'rest'}"),
    (
        "differ in their task",
        both(files(BIDS, R, ids=IDS[:3]), files(BIDS.replace("rest", "x"), R[3:], ids=IDS[3:])),
        {"entities": {"task": ["rest", "x"]}},
        {"entities": {"task": "*"}},
    ),
    (
        "Did you mean 'task'",
        both(TWO_TASKS, given(entities={"tsk": "rest"})),
        given(entities={"task": "rest"}),
    ),
    (
        "Did you mean 'rest'",
        both(TWO_TASKS, given(entities={"task": "rst"})),
        given(entities={"task": "rest"}),
    ),
    (
        "has a task.*'rest'",
        both(TWO_TASKS, given(entities={"task": ""})),
        given(entities={"task": "rest"}),
    ),
    (
        "Import a file of many subjects by itself",
        files("{}.npy", [R, R[::-1]], ids=["all", "other"]),
        given(source="all.npy", ids=IDS),
    ),
    (
        "with import_timeseries",
        files("{}.npy", time_series()),
        lambda: (hpcpm.import_timeseries, {"source": HERE}),
    ),
    (
        "numpy.save",
        text("source", "all.pkl", "."),
        lambda: np.save("all", R) or {"source": "all.npy", "ids": IDS},
    ),
    ("`variable`.*'fc'", files("{}.mat", R, in_mat), {"variable": "fc"}),
    ("Did you mean 'fc'", files("{}.mat", R, in_mat, variable="FC"), given(variable="fc")),
    ("no matrix 'CC'.*'PC'", files("{}.netcc", R, as_netcc), given(variable="PC")),
    (
        "By their names",
        both(
            files("ROICorrelation_{}.txt", R, ids=IDS[:2]),
            files("ROICorrelation_FisherZ_{}.txt", Z),
            given(source="*.txt"),
        ),
        given(source="*FisherZ*.txt"),
    ),
    ("r or Fisher z", given(source=with_diagonal(R, 0), ids=IDS), "measure='r'"),
    ("but you passed measure='r'", files("{}.npy", Z, measure="r"), {"measure": "z"}),
    (
        "Subject\\*_Condition001.mat",
        both(conn(1, phenotypes=PEOPLE), conn(2)),
        given(source="resultsROI_Subject*_Condition001.mat"),
    ),
    ("order of its edges", given(source=EDGES, ids=IDS), "edge_order='upper'"),
    (
        "order of its edges",
        given(source=Z[:, *np.tril_indices(12, -1)], ids=IDS),
        "edge_order='nilearn'",
    ),
    ("before 'e2'", vectors(NAMED_EDGES.sort_index(axis=1), ids=IDS), vectors(NAMED_EDGES)),
    ("neither square", vectors(NAMED_EDGES.assign(age=AGES), ids=IDS), vectors(NAMED_EDGES)),
    (
        "has it on the right",
        files("{}.tsv", R, lambda path, matrix: relmat(path, matrix, SIDED), atlas=ATLAS),
        given(atlas=ATLAS[::-1]),
        given(atlas=ATLAS.assign(name=SIDED[::-1])),
    ),
    (
        "Add a first line",
        both(stack(), text("atlas", "a.txt", "-3 5\n" * 12)),
        text("atlas", "a.txt", "x y\n" + "-3 5\n" * 12),
    ),
    (
        "should be a number",
        stack(atlas=ATLAS.assign(x=["far"] + [3] * 11)),
        "missing=['far']",
        stack(atlas=ATLAS.assign(x=3)),
    ),
    ("Save a struct", both(stack(), as_scalar), as_struct),
    (
        "end its name in .csv",
        table("id,age\n" + rows_of("{},{}"), "t.xlsx"),
        table("id,age\n" + rows_of("{},{}")),
    ),
    (
        "more cells than",
        table("id,age,town\n" + rows_of("{},{},Bath, UK")),
        table("id,age,town,land\n" + rows_of("{},{},Bath, UK")),
        table("id,age,town\n" + rows_of('{},{},"Bath, UK"')),
    ),
    (
        "Write NA there",
        table("id age x\n" + rows_of("{} {} 5").removesuffix(" 5\n")),
        table("id age x\n" + rows_of("{} {} 5").removesuffix("5\n") + "NA"),
    ),
    (
        "could be in",
        stack(
            phenotypes=PEOPLE.assign(subject=IDS[::-1])
            .iloc[:, ::-1]
            .rename(columns={"id": "participant_id"})
        ),
        "id_column='participant_id'",
    ),
    (
        "holds ids such as",
        stack(phenotypes=pd.DataFrame({"code": [int(id_[4:]) for id_ in IDS], "age": AGES})),
        {"id_column": "code"},
    ),
    (
        "No id in the data",
        stack(phenotypes=PEOPLE.assign(n=range(300, 307)), id_column="n"),
        {"id_column": "id"},
    ),
    (
        "No id in the data",
        both(
            *(
                files(f"{n}x{{}}y.npy", R[n:], ids=[id_[4:]], phenotypes=PEOPLE)
                for n, id_ in enumerate(IDS)
            )
        ),
        {"id_pattern": r"x(\d+)"},
    ),
    ("Keep one row", stack(phenotypes=PEOPLE.iloc[[*range(7), 0]]), stack(phenotypes=PEOPLE)),
    ("each row is a visit", stack(phenotypes=visits("wave")), "visit={'wave': 'a'}"),
    ("holds the visits", stack(phenotypes=visits("when"), visit="a"), {"visit": {"when": "a"}}),
    ("no visit 'c'.*'a'", stack(phenotypes=visits("wave"), visit="c"), {"visit": "a"}),
    (
        "like a code",
        stack(phenotypes=PEOPLE.assign(x=[21, 22, 22, 23, 24, 25, -3])),
        "missing={'x': [-3]}",
        {"missing": {"x": []}},
    ),
    (
        "Did you mean 'age'",
        stack(phenotypes=PEOPLE, missing={"ages": [0]}),
        {"missing": {"age": [0]}},
    ),
    ("Did you mean 'id'", stack(phenotypes=PEOPLE, id_column="ids"), given(id_column="id")),
    ("decimals or thousands", table("id\tage\n" + rows_of("{}\t{}.000")), "decimal='.'"),
    ("decimals or thousands", table("id\tage\n" + rows_of("{}\t{},000")), "decimal=','"),
    (
        "name is taken",
        stack(phenotypes=PEOPLE, derive={"age": "age + 1"}),
        given(derive={"a": "age + 1"}),
    ),
    (
        "backticks",
        stack(phenotypes=PEOPLE.assign(**{"a b": 1}), derive={"c": "a b"}),
        given(derive={"c": "`a b`"}),
    ),
    (
        "one comparison at a time",
        stack(phenotypes=PEOPLE, derive={"c": "20 < age < 30"}),
        given(derive={"c": "20 < age and age < 30"}),
    ),
    (
        "Did you mean 'sqrt'",
        stack(phenotypes=PEOPLE, derive={"c": "sqr(age)"}),
        given(derive={"c": "sqrt(age)"}),
    ),
    (
        "Did you mean 'age'",
        stack(phenotypes=PEOPLE, derive={"c": "ages"}),
        given(derive={"c": "age"}),
    ),
]


def is_the_study(dataset):
    numbers = [int(re.sub(r"\D", "", subject)) for subject in dataset["subject"].values]
    dataset = dataset.isel(subject=np.argsort(numbers))
    np.testing.assert_allclose(dataset["connectivity"], EDGES, atol=1e-5)
    if "age" in dataset:
        assert dataset["age"].values.tolist() == AGES


@each_way_out(CONNECTOMES)
def test_advice_on_connectomes(cause, refused, way_out):
    follow(hpcpm.import_connectomes, is_the_study, cause, refused, way_out)


WITH_DIAGONAL = np.abs(with_diagonal(Z, 0) * 40).round() * (np.abs(Z) > 0.1)
EMPTY_PLACES = WITH_DIAGONAL[:, *np.triu_indices(12)]
#: Here the right data differ, so each row begins with their shape.
OTHER_STUDIES = [
    ((7, 66), "r or Fisher z", given(source=Z / 4), "measure='z'", "measure='other'"),
    (
        (7, 66),
        "holds its diagonal",
        given(source=EMPTY_PLACES, edge_order="upper"),
        "diagonal=True",
    ),
    (
        (7, 78),
        "holds its diagonal",
        given(source=EMPTY_PLACES, edge_order="upper"),
        "diagonal=False",
    ),
    (
        (3, 66),
        "none for subject 2",
        conn(1, [1, 3, 4], phenotypes=pd.DataFrame({"id": [1, 2, 3, 4]})),
        {"id_pattern": r"Subject(\d+)"},
    ),
    (
        (70, 66),
        "If each column is a subject",
        given(source=BY_COLUMN.T, edge_order="upper", measure="z"),
        {"ids": list(range(70))},
        {"phenotypes": pd.DataFrame({"age": range(70)})},
    ),
]


@pytest.mark.parametrize(
    ("shape", "cause", "refused", "way_out"),
    [(*row[:3], way_out) for row in OTHER_STUDIES for way_out in row[3:]],
)
def test_advice_that_settles_a_studys_shape(shape, cause, refused, way_out):
    def is_right(dataset):
        assert dataset["connectivity"].shape == shape

    follow(hpcpm.import_connectomes, is_right, cause, refused, way_out)


# Scans

SERIES = time_series()
BOLD = "{}_task-rest_space-MNI_desc-preproc_bold.nii"
IN_MNI = {"atlas": "labels.nii", "smoothing": 0}
SMOOTH_NODES = scipy.ndimage.uniform_filter1d(SERIES, 4, axis=2)
SIDEWAYS = scipy.ndimage.uniform_filter1d(SERIES, 3, axis=1).transpose(0, 2, 1)


def as_image(path, series):
    labels = np.arange(1, 13, dtype=np.int16).reshape(2, 2, 3)
    nibabel.save(nibabel.Nifti1Image(labels, np.eye(4)), "labels.nii")
    nibabel.save(nibabel.Nifti1Image(series.T.reshape(2, 2, 3, -1), np.eye(4)), path)


def as_confounds(path, _):
    kinds = ("", "_derivative1", "_power2", "_derivative1_power2")
    names = [f"{a}_{b}{c}" for a in ("trans", "rot") for b in "xyz" for c in kinds]
    compcor = [f"a_comp_cor_0{n}" for n in range(5)]
    values = np.random.default_rng(0).normal(size=(60, 30))
    confounds = pd.DataFrame(values, columns=[*names, *compcor, "cosine00"])
    confounds.assign(framewise_displacement=0.1).to_csv(path, sep="\t", index=False)
    path.with_suffix(".json").write_text(json.dumps({n: {"Mask": "combined"} for n in compcor}))


def images(name=BOLD, **options):
    return both(files(name, SERIES, as_image, IDS[:2]), given(source="sub*.nii", **options))


def confounds(ids=IDS[:2], **options):
    name = "{}_task-rest_desc-confounds_timeseries.tsv"
    return lambda: files(name, SERIES, as_confounds, ids)() and options


def series(name="{}_task-rest.npy", **options):
    return files(name, SERIES, ids=IDS[:2], **options)


def offline_shen():
    """Nothing is fetched: the name stands for two files of twelve nodes."""
    nodes = [{"attr": [1] * 5, "x": 0, "y": 0, "z": 0}] * 12
    Path("shen.json").write_text(json.dumps({"rois": nodes}))
    Path("humanmni.json").write_text(json.dumps({"labels": {"data": [{"labels": {}}] * 5}}))
    return [Path("shen.json"), Path("humanmni.json")]


WIDE = {"repetition_time": 5, "band": (0.008, 0.099)}
SCANS = [
    (
        "Import one kind",
        both(
            images("{}.nii", denoise=False),
            series("{}.npy"),
            given(source=["sub*.nii", "*.npy"], average_runs=True),
        ),
        given(source="*.npy"),
    ),
    (
        "need a label image",
        images(denoise=False),
        {"atlas": "labels.nii"},
        {"atlas": ["labels.nii", "shen268"]},
    ),
    (
        "too few for a band-pass",
        both(images(**IN_MNI), confounds(**WIDE), given(repetition_time=9)),
        {"repetition_time": 5},
        {"band": (0.004, 0.055)},
    ),
    (
        "repetition time",
        both(images(**IN_MNI), confounds(band=WIDE["band"])),
        {"repetition_time": 5},
    ),
    (
        "no motion table",
        both(series(denoise=False), confounds(IDS[:1])),
        "exclude='none'",
        confounds(),
    ),
    ("Denoising needs", images(**IN_MNI), "denoise=False", confounds(**WIDE)),
    (
        "is denoised. Pass",
        images("{}_task-rest.nii", **IN_MNI),
        "denoise=False",
        confounds(denoise=True, **WIDE),
    ),
    ("is denoised. Pass", both(series(), confounds(**WIDE)), "denoise=False", "denoise=True"),
    ("Leave out denoise=True", series("ROISignals_{}.txt", denoise=True), {"denoise": None}),
    (
        "own space",
        images(BOLD.replace("MNI", "T1w"), denoise=False, **IN_MNI),
        both(removing("sub*"), images()),
    ),
    (
        "Use import_connectomes",
        files("{}.npy", R, ids=IDS[:2]),
        lambda: (hpcpm.import_connectomes, {"source": HERE}),
    ),
    ("along the rows", files("{}.npy", SIDEWAYS, ids=IDS[:2]), "time_axis=1"),
    ("along the rows", files("{}.npy", SMOOTH_NODES, ids=IDS[:2]), "time_axis=0"),
    (
        "decimals or thousands",
        files(
            "{}.txt",
            SERIES,
            lambda path, s: np.savetxt(
                path, [["1.001", *row[1:]] for row in (500 + 50 * s).astype(int)], "%s"
            ),
            IDS[:2],
        ),
        "decimal=','",
    ),
]


@each_way_out(SCANS)
def test_advice_on_scans(cause, refused, way_out, monkeypatch):
    def is_right(dataset):
        assert dataset["connectivity"].shape == (2, 66)
        assert dataset["connectivity"][:, -1].notnull().all()

    monkeypatch.setattr(atlases, "download_shen", offline_shen)
    follow(hpcpm.import_timeseries, is_right, cause, refused, way_out)


# Trials

LOG = trials(("01", "02"), ("a", "b"), 60)
LOG.iloc[:, 3:] = LOG.iloc[:, 3:].sample(frac=1, random_state=0).to_numpy()  # misses by chance
UNNUMBERED = LOG.drop(columns="trial")
HALVES = LOG.assign(day=1 + (LOG["trial"] > 30), trial=(LOG["trial"] - 1) % 30 + 1)
PICKS = LOG[["subject", "condition", "trial"]].assign(
    choice=1 + LOG["state"] + 2 * LOG["choice1"], gain=50.0, loss=-25.0 * (LOG["rt1"] > 1)
)
OWN = {"responses": {"choice": [1, 2, 3, 4]}}
SUBJECTS = pd.DataFrame({"code": ["01", "02"], "age": [21, 34]})


def log(frame, **options):
    return given(source=frame, **options)


def with_cell(frame, column, value):
    """In a row where the response was missed."""
    frame = frame.astype({column: object})
    frame.loc[LOG["choice1"].isna().argmax(), column] = value
    return frame


def with_screens(*kinds):
    """Each trial is followed by rows of these kinds."""
    shown = PICKS.drop(columns="trial").assign(screen="pick")
    others = (shown[["subject", "condition"]].assign(screen=kind) for kind in kinds)
    return pd.concat([shown, *others]).sort_index(kind="stable").reset_index(drop=True)


def logs_with_a_counter():
    for (subject, condition), rows in LOG.groupby(["subject", "condition"]):
        rows.assign(subject=rows.index).to_csv(f"{subject}_{condition}.csv", index=False)
    return {"source": "*.csv"}


CATCHES = with_screens("fixation").assign(
    screen=lambda rows: rows["screen"].mask(
        rows["choice"].isna() & (rows["screen"] == "pick"), "catch"
    )
)
TRIALS = [
    ("not both", log(LOG, task="twostep", **OWN), {"responses": None}),
    (
        "not both",
        log(PICKS, task="igt", **OWN),
        {"task": None},
        {"responses": None, "codes": {"choice": [1, 2, 3, 4]}},
    ),
    (
        "can't be named",
        log(PICKS.rename(columns={"choice": "length"}), responses={"length": [1, 2, 3, 4]}),
        given(columns={"choice": "length"}, **OWN),
    ),
    (
        "Did you mean 'choice1'",
        log(LOG, columns={"choice_1": "choice1"}),
        {"columns": {"choice1": "choice1"}},
    ),
    ("isn't the two-step task", log(PICKS), {"task": "igt"}, OWN),
    ("is reward", log(LOG.rename(columns={"reward": "paid"})), {"columns": {"reward": "paid"}}),
    ("is subject", log(LOG.rename(columns={"subject": "who"})), {"columns": {"subject": "who"}}),
    ("reward could be", log(LOG.assign(won=1 - LOG["reward"])), "columns={'reward': 'reward'}"),
    (
        "could be in",
        log(LOG.assign(id=LOG["condition"]), subjects=SUBJECTS, id_column="code"),
        "columns={'subject': 'subject'}",
    ),
    (
        "each row is a visit",
        log(LOG, subjects=pd.concat([SUBJECTS.assign(wave=n) for n in (1, 2)]), id_column="code"),
        "visit={'wave': '1'}",
    ),
    ("To pick trials", log(LOG, visit=1), {"visit": None, "rows": "trial > 0"}),
    (
        "session of its own",
        both(logs_with_a_counter, given(id_pattern=None)),
        lambda: {"columns": {"subject": ""}, "id_pattern": r"(\d+)_(\w)"},
    ),
    (
        "same trial number",
        log(LOG.rename(columns={"condition": "drug"})),
        {"columns": {"condition": "drug"}},
    ),
    ("same trial number", log(HALVES.rename(columns={"day": "block"})), "columns={'trial': ''}"),
    (
        "more than one 'day'",
        log(UNNUMBERED.rename(columns={"condition": "day"})),
        "columns={'condition': 'day'}",
    ),
    (
        "more than one 'day'",
        log(HALVES.drop(columns="trial")),
        "columns={'condition': 'condition'}",
    ),
    (
        "back and forth",
        log(PICKS.assign(trial=2 * PICKS["trial"] - (PICKS["condition"] == "a")), **OWN),
        "columns={'condition': 'condition'}",
    ),
    (
        "may not be trials",
        log(with_screens("fixation", "cue"), **OWN),
        '''rows="`screen` not in ['fixation', 'cue']"''',
    ),
    (
        "may not be trials",
        log(with_screens(2).replace("pick", 1), **OWN),
        "rows='`screen` not in [2.0]'",
    ),
    ("may not be trials", log(CATCHES, **OWN), '''rows="`screen` not in ['fixation']"'''),
    (
        "screens or breaks",
        log(with_screens("x").rename(columns={"screen": "what"}), **OWN),
        {"rows": "what == 'pick'"},
    ),
    ("Remove it", log(pd.concat([LOG, LOG[:60].assign(subject="03")])), log(LOG)),
    (
        "codes choice1",
        log(with_cell(LOG, "choice1", "x")),
        {"codes": {"choice1": [0, 1]}},
        log(LOG),
    ),
    ("codes reward", log(LOG.assign(reward=2 - LOG["reward"])), {"codes": {"reward": [2, 1]}}),
    (
        "all four",
        log(LOG.assign(choice2=(1 + LOG["choice2"] + 2 * LOG["state"]).fillna(7))),
        {"codes": {"choice2": [1, 2, 3, 4]}},
    ),
    (
        "can't be the second choice",
        log(LOG.assign(choice2=1, alien=LOG["choice2"])),
        {"columns": {"choice2": "alien"}},
    ),
    (
        "doesn't predict",
        log(LOG.assign(choice1=LOG["reward"], ship=LOG["choice1"])),
        {"columns": {"choice1": "ship"}},
    ),
    (
        "none of its options",
        log(with_cell(PICKS, "choice", 7), task="igt"),
        {"codes": {"choice": [1, 2, 3, 4]}},
        log(PICKS),
    ),
    (
        "none of its options",
        log(with_cell(PICKS, "choice", 0), responses={"choice": [1, 2, 3, 4, 5]}),
        {"codes": {"choice": [1, 2, 3, 4, 5]}},
    ),
    (
        "tell the options",
        log(with_cell(PICKS, "choice", 7).assign(outcome=1), task="bandit"),
        {"codes": {"choice": [1, 2, 3, 4]}},
    ),
    (
        "beside a response",
        log(PICKS.replace({"loss": {0: np.nan}}), task="igt"),
        "missing={'loss': []}",
        log(PICKS),
    ),
    ("should be a number", log(with_cell(LOG, "rt1", "late")), "missing=['late']", log(LOG)),
]


def are_the_trials(dataset):
    expected = {stage: LOG[stage] for stage in STAGES} | {"choice": PICKS["choice"] - 1}
    assert dataset.sizes["session"] == 4
    for name in ["choice"] if "choice" in dataset else STAGES:
        assert dataset[name].values.ravel().tolist() == expected[name].fillna(-1).tolist()


@each_way_out(TRIALS)
def test_advice_on_trials(cause, refused, way_out):
    follow(hpcpm.import_trials, are_the_trials, cause, refused, way_out)


SHIFTED = PICKS.assign(choice=PICKS["choice"] - (PICKS["subject"] == "01"), outcome=LOG["state"])
#: Each row begins with the sessions and trials that it should give.
OTHER_SESSIONS = [
    (
        (8, 30),
        "'condition \\+ its name'",
        log(HALVES),
        {"columns": {"condition": "condition + day"}},
    ),
    (
        (8, 30),
        "more than one 'day'",
        log(HALVES.drop(columns="trial")),
        "columns={'condition': 'condition + day'}",
    ),
    (
        (2, 120),
        "more than one 'day'",
        log(UNNUMBERED.rename(columns={"condition": "day"})),
        "columns={'condition': ''}",
    ),
    (
        (2, 120),
        "back and forth",
        log(PICKS.assign(trial=2 * PICKS["trial"] - (PICKS["condition"] == "a")), **OWN),
        "columns={'condition': ''}",
    ),
    (
        (4, 120),
        "screens or breaks",
        log(with_screens("x").drop(columns="screen"), **OWN),
        "rows='all'",
    ),
    (
        (4, 60),
        "one coding",
        log(SHIFTED, task="bandit"),
        log(SHIFTED.assign(choice=PICKS["choice"])),
        {"codes": {"choice": [0, 1, 2, 3, 4]}},
    ),
]


@pytest.mark.parametrize(
    ("shape", "cause", "refused", "way_out"),
    [(*row[:3], way_out) for row in OTHER_SESSIONS for way_out in row[3:]],
)
def test_advice_that_settles_the_sessions(shape, cause, refused, way_out):
    def is_right(dataset):
        assert (dataset.sizes["session"], dataset.sizes["trial"]) == shape

    follow(hpcpm.import_trials, is_right, cause, refused, way_out)


# Adding phenotypes


def stored(**options):
    return lambda: {"data": hpcpm.import_connectomes(R, PEOPLE.assign(x=1), ids=IDS), **options}


ADDITIONS = [
    ("nothing to add", stored(), {"phenotypes": PEOPLE}, {"derive": {"y": "x"}}),
    (
        "other values",
        stored(phenotypes=PEOPLE.assign(x=2)),
        "replace=True",
        given(phenotypes=PEOPLE.assign(y=2)),
    ),
    ("each row is a visit", stored(phenotypes=visits("wave")), "visit={'wave': 'a'}"),
]


@each_way_out(ADDITIONS)
def test_advice_on_adding(cause, refused, way_out):
    follow(hpcpm.add_phenotypes, is_the_study, cause, refused, way_out)

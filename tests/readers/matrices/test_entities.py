"""BIDS folders that hold several kinds of scan."""

import numpy as np
import pandas as pd
import pytest

import hpcpm
from hpcpm import InputError
from tests.readers.matrices.writers import relmat
from tests.readers.samples import EDGES, IDS, UPPER, R, advice, correlations, notes, write_each

OTHER = correlations(seed=3)
RELMAT = "_stat-pearsoncorrelation_relmat.tsv"


@pytest.mark.parametrize(
    ("name", "other"),
    [
        ("{}_task-rest.npy", "{}_task-faces.npy"),
        ("{}_ses-2_run-1.npy", "{}_ses-1_run-1.npy"),
        ("{}/ses-2/fc.npy", "{}/ses-1/fc.npy"),
        ("{}_feature-gsr.npy", "{}_feature-aroma.npy"),
        ("{}_task-rest.npy", "{}_task-rest_acq-mb.npy"),
    ],
)
def test_only_runs_are_averaged_unasked(name, other, tmp_path):
    write_each(write_each(tmp_path, name, R), other, OTHER[:5], ids=IDS[:5])
    given = advice("entities", hpcpm.import_connectomes, tmp_path, average_runs=True)
    np.testing.assert_allclose(
        hpcpm.import_connectomes(tmp_path, **given)["connectivity"], EDGES, 1e-6
    )
    both = dict.fromkeys(given["entities"], "*")
    dataset = hpcpm.import_connectomes(tmp_path, entities=both, average_runs=True)
    expected = (EDGES[0] + np.arctanh(OTHER[0][UPPER])) / 2
    np.testing.assert_allclose(dataset["connectivity"][0], expected, atol=1e-6)


def test_subjects_dont_mix_tasks_unasked(tmp_path):
    write_each(tmp_path, "{}_task-rest.npy", R[:4], ids=IDS[:4])
    write_each(tmp_path, "{}_task-faces.npy", R[4:], ids=IDS[4:])
    dataset = hpcpm.import_connectomes(
        tmp_path, **advice("entities", hpcpm.import_connectomes, tmp_path)
    )
    assert dataset["subject"].values.tolist() == IDS[:4]
    assert "Subjects who have no such file: 3" in notes(dataset)
    dataset = hpcpm.import_connectomes(tmp_path, entities={"task": ["rest", "faces"]})
    assert dataset.sizes["subject"] == 7


@pytest.mark.parametrize(
    ("entities", "expected"),
    [
        ({"task": "*"}, ["Files of any task are taken as one kind."]),
        ({"task": "task-rest"}, ["Only the files with task-rest are read."]),
        (
            {"task": ["rest", ""], "acq": "", "ses": "*"},
            [
                "Only the files with task-rest or no task, and with no acq are read.",
                "Files of any ses are taken as one kind.",
            ],
        ),
    ],
)
def test_the_notes_say_which_files_were_chosen(entities, expected, tmp_path):
    write_each(tmp_path, "{}_ses-1_task-rest.npy", R)
    dataset = hpcpm.import_connectomes(tmp_path, entities=entities)
    assert [note for note in dataset.attrs["notes"] if "task" in note or "ses" in note] == expected


def test_a_hyphen_makes_no_entity(tmp_path):
    write_each(tmp_path, "sub-study/fc-{}.npy", R, ids=range(7))
    assert hpcpm.import_connectomes(tmp_path, id_pattern=r"fc-(\d)").sizes["subject"] == 7


def test_what_describes_a_subject_needs_no_choice(tmp_path):
    names = [
        f"{subject}_ses-2019{n}_site-{n % 2}_dir-{'AP'[n % 2]}" for n, subject in enumerate(IDS)
    ]
    dataset = hpcpm.import_connectomes(write_each(tmp_path, "{}.npy", R, ids=names))
    assert dataset["subject"].values.tolist() == IDS


@pytest.mark.parametrize("pattern", ["", "**/*_seg-G*"])
def test_one_refusal_settles_an_xcp_d_folder(pattern, tmp_path):
    for atlas, task, matrices in (
        ("Glasser", "rest", R),
        ("Gordon", "rest", OTHER),
        ("Gordon", "x", OTHER),
    ):
        stem = f"{{0}}/func/{{0}}_ses-01_task-{task}_space-fsLR_seg-{atlas}"
        write_each(tmp_path, stem + RELMAT, matrices, relmat)
        write_each(tmp_path, stem + "_stat-reho_bold.tsv", matrices[:, 0])
    source = tmp_path / pattern
    advised = advice("entities", hpcpm.import_connectomes, source)
    for given in advised, {"entities": {"atlas": "glasser", "session": 1}}:
        dataset = hpcpm.import_connectomes(source, **given)
        np.testing.assert_allclose(dataset["connectivity"], EDGES, 1e-6)
    assert advice("entities", hpcpm.import_connectomes, source, entities={"atlas": "Gordon"}) == {
        "entities": {"atlas": "Gordon", "task": "rest"}
    }


@pytest.mark.parametrize(
    ("entities", "cause"),
    [({"tsk": "rest"}, "Did you mean 'task'"), ({"task": ["rest", "rst"]}, "has task-rst")],
)
def test_an_entity_that_isnt_there(entities, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        hpcpm.import_connectomes(write_each(tmp_path, "{}_task-rest.npy", R), entities=entities)


def test_session_zero_is_found_with_any_padding(tmp_path):
    write_each(write_each(tmp_path, "{}_ses-00.npy", R), "{}_ses-01.npy", OTHER)
    dataset = hpcpm.import_connectomes(tmp_path, entities={"ses": 0})
    np.testing.assert_allclose(dataset["connectivity"], EDGES, 1e-6)


def test_xcp_ds_multiverse_keeps_its_motion(tmp_path):
    stem = "{}_task-rest_hash-0a1b+2c3d"
    write_each(tmp_path, stem + "_space-fsLR_seg-Gordon" + RELMAT, R, relmat)
    tables = [pd.DataFrame({"framewise_displacement_hash-0a1b+2c3d": [0, n]}) for n in range(7)]
    write_each(tmp_path, stem + "_motion.tsv", tables, lambda path, t: t.to_csv(path, sep="\t"))
    np.testing.assert_allclose(hpcpm.import_connectomes(tmp_path)["mean_fd"], np.arange(7) / 2)

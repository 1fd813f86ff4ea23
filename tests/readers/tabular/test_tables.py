"""Tables as people save them, through the phenotypes and through the trials."""

import csv

import numpy as np
import pandas as pd
import pyreadstat
import pytest
from hypothesis import given
from hypothesis import strategies as st

import hpcpm
from hpcpm import InputError
from hpcpm.readers.tabular.read import read_table
from tests.readers.samples import IDS, R, assert_same, left_out, notes, people, trials


def text(change=str, name="t.csv", encoding="utf-8", newline="\n", **style):
    def save(table, folder):
        content = change(table.to_csv(index=False, **style))
        (folder / name).write_bytes(content.replace("\n", newline).encode(encoding))
        return folder / name

    return save


def excel(table, folder):
    with pd.ExcelWriter(folder / "t.XLSX", engine="openpyxl") as workbook:
        pd.DataFrame({"Read me": ["Wave 2"]}).to_excel(workbook, sheet_name="About", index=False)
        table.to_excel(workbook, sheet_name="Data", index=False, startrow=3, startcol=1)
        workbook.sheets["Data"]["A1"] = "Study of eating"
    return folder / "t.XLSX"


def spss(table, folder):
    """Gaps are a code that the file declares as missing."""
    gappy = [name for name in table if table[name].isna().any()]
    ranges = {name: [{"lo": -7, "hi": -7}] for name in gappy}
    pyreadstat.write_sav(table.fillna(-7), folder / "t.sav", missing_ranges=ranges)
    return folder / "t.sav"


def r_table(table, folder):
    style = {"sep": " ", "index_label": False, "na_rep": "NA", "quoting": csv.QUOTE_NONNUMERIC}
    table.to_csv(folder / "t.txt", **style)
    return folder / "t.txt"


def insert(line, at):
    return lambda content: "\n".join([*content.split("\n")[:at], line, *content.split("\n")[at:]])


SAVED = {
    "tabs": text(sep="\t", name="t.tsv", na_rep="n/a"),
    "pipes": text(sep="|", na_rep="."),
    "semicolons": text(sep=";"),
    "decimal commas": text(sep=";", decimal=",", encoding="cp1252", newline="\r\n"),
    "quoted decimal commas": text(decimal=","),
    "tabs and decimal commas": text(sep="\t", decimal=","),
    "byte-order mark": text(encoding="utf-8-sig", newline="\r\n"),
    "Excel's Unicode text": text(sep="\t", encoding="utf-16", newline="\r\n", name="t.txt"),
    "old Mac line ends": text(newline="\r"),
    "all quoted": text(quoting=csv.QUOTE_ALL, na_rep="#N/A"),
    "title": text(insert("Study of eating, wave 2\n", 0)),
    "padded title": text(insert("Study of eating;;;\nSubject;all;;\n;;;", 0), sep=";"),
    "separator line": text(insert("sep=;", 0), sep=";"),
    "empty rows": text(lambda content: insert("\n,,,\n  ", 3)(content) + ",,,\n\n"),
    "empty last column": text(lambda content: content.replace("\n", ",\n")),
    "padded cells": text(lambda content: content.replace("\t", " \t "), sep="\t"),
    "exponents": text(float_format="%.10e"),
    "Excel": excel,
    "SPSS": spss,
    "R": r_table,
    "DataFrame with an index": lambda table, _: table.set_index(table.columns[0]),
    "nullable DataFrame": lambda table, _: table.convert_dtypes(),
    "categorical DataFrame": lambda table, _: table.astype("category"),
}


@pytest.mark.parametrize("way", SAVED)
def test_resaved_phenotypes(way, tmp_path):
    dataset = hpcpm.import_connectomes(R, SAVED[way](people()[::-1], tmp_path), ids=IDS)
    assert dataset["subject"].values.tolist() == IDS
    for name in ("score", "age", "site"):
        np.testing.assert_array_equal(dataset[name], people()[name])


@pytest.mark.parametrize("way", SAVED)
def test_resaved_trials(way, tmp_path):
    table = trials(length=60).assign(site="Zürich")
    dataset = hpcpm.import_trials(SAVED[way](table, tmp_path)).drop_vars(
        "column_1", errors="ignore"
    )
    assert_same(dataset, hpcpm.import_trials(table))


def test_spss_labels_stand_beside_their_codes(tmp_path):
    table = pd.DataFrame({"id": IDS[:3], "site": [1, 2, np.nan], "q": [1, 2, 3]})
    labels = {"site": {1: "Oslo", 2: "Bern"}, "q": {1: "never"}}
    pyreadstat.write_sav(table, tmp_path / "t.sav", variable_value_labels=labels)
    dataset = hpcpm.import_connectomes(R[:3], tmp_path / "t.sav")
    assert dataset["site_label"].values.tolist() == ["Oslo", "Bern", ""]
    np.testing.assert_array_equal(dataset["site"], table["site"])
    assert "q_label" not in dataset


def test_other_letter_case():
    table = trials()
    shouted = table.rename(columns=str.upper).rename(columns={"CHOICE1": "Choice 1"})
    shouted.loc[5, "CONDITION"] = "A"
    assert_same(hpcpm.import_trials(shouted), hpcpm.import_trials(table))


def column(cells, tmp_path, separator=",", **options):
    """The phenotypes from a file whose one column holds these cells."""
    table = pd.DataFrame({"id": IDS[: len(cells)], "x": cells})
    table.to_csv(tmp_path / "t.csv", index=False, sep=separator)
    return hpcpm.import_connectomes(R, tmp_path / "t.csv", ids=IDS, **options)


@pytest.mark.parametrize(
    "gap", ["-9999", "-9999.0", "-999", "999", "99", "n/a", "NA", ".", "#DIV/0!", "Inf"]
)
def test_a_gap_is_never_a_score(gap, tmp_path):
    np.testing.assert_array_equal(column(["1", gap, "3.5"], tmp_path)["x"], [1, np.nan, 3.5])


@pytest.mark.parametrize("cells", [[450, 999, 1210], [85, 99, 130], [-1500, -999, 200]])
def test_a_score_that_looks_like_a_code_is_kept(cells, tmp_path):
    assert column(cells, tmp_path)["x"].values.tolist() == cells


def test_the_users_own_codes_for_gaps(tmp_path):
    dataset = column(["1", "-1", "refused", "77"], tmp_path, missing=["Refused", -1, "77"])
    np.testing.assert_array_equal(dataset["x"], [1, np.nan, np.nan, np.nan])


def test_numbers_with_a_stray_word_are_neither_scores_nor_a_factor(tmp_path):
    dataset = column(["21", "about 30", "25"], tmp_path)
    assert "x" not in dataset
    assert dataset["x_as_text"].values.tolist() == ["21", "about 30", "25"]
    assert "'x' holds numbers, but also 'about 30'" in notes(dataset)


@pytest.mark.parametrize(
    ("cells", "separator", "expected"),
    [
        (["1,234.5", "1,234", "12"], ",", [1234.5, 1234, 12]),
        (["1.234,5", "1.234", "12"], ";", [1234.5, 1234, 12]),
        (["1\u00a0645\u00a0965,157", "1,250"], ";", [1645965.157, 1.25]),
        (["1.234", "2.345"], ",", [1.234, 2.345]),
        (["1,234", "2,345"], ";", [1.234, 2.345]),
        (["\N{MINUS SIGN}2", "(3.5)", "\uff11\uff12"], ",", [-2, -3.5, 12]),
        (["TRUE", "false"], ",", [1, 0]),
        (["1_2", "3_4"], ",", ["1_2", "3_4"]),
        (["12345678901234567890", "12345678901234567891"], ",", None),
        (["None", "SSRI", "ssri", "SSRI", "n/a"], ",", ["None", "SSRI", "SSRI", "SSRI", ""]),
    ],
)
def test_spellings_of_values(cells, separator, expected, tmp_path):
    assert column(cells, tmp_path, separator)["x"].values.tolist() == (expected or cells)


@pytest.mark.parametrize(("mark", "separator"), [(",", ","), (".", ";"), (".", ","), (".", "\t")])
def test_a_mark_that_could_mean_either_is_asked_about(mark, separator, tmp_path):
    cells = ["987", f"1{mark}234"]
    with pytest.raises(InputError, match=r"'x' has '1.234' in row 3 of t\.csv.*decimal="):
        column(cells, tmp_path, separator)
    assert column(cells, tmp_path, separator, decimal=mark)["x"].values.tolist() == [987, 1.234]


def test_tabs_dont_show_the_mark_and_a_column_that_does_overrules_decimal(tmp_path):
    with pytest.raises(InputError, match="decimal="):
        column(["1.452", "1.388"], tmp_path, "\t")
    assert column(["0.5", "1.234"], tmp_path, ",", decimal=",")["x"].values.tolist() == [0.5, 1.234]


def test_rows_of_units_and_totals_spoil_no_column(tmp_path):
    (tmp_path / "t.csv").write_text("id,age\n,years\nsub-002,21\nsub-007,34\nTotal,55\n")
    dataset = hpcpm.import_connectomes(R[:2], tmp_path / "t.csv", ids=IDS[:2])
    assert dataset["age"].values.tolist() == [21, 34]
    assert left_out(dataset) == {"Total": "no connectome"}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "is empty"),
        ("id,age\n", "no rows below"),
        ("id,age,id\n2,3,4\n", "more than one column named 'id'"),
        ("sub-002,21,f\nsub-007,34,m\nsub-010,19,m\n", "has no header"),
        ("id,age,bmi\n2,21,20\n7,34,22,5\n10,19,23\n", "Row 3 of t.csv has more cells"),
        ("id,age\n2,21,5\n7,34,5\n", "Row 2 of t.csv has more cells"),
        ("id,age\n" + "2,21\n" * 150 + "7,34,5\n", "Row 152 of t.csv has more cells"),
        ("id age bmi\n2 21 20\n7 22\n10 19 23\n", "Row 3 of t.csv has too few cells"),
        ('id,age\n2,"21\n7,34\n', "Can't read"),
        ("PK\x03\x04\x00\x00\x08\x00\x01\x02", "is not text"),
    ],
    ids=range(10),
)
def test_a_broken_table_is_refused_with_its_cause(content, cause, tmp_path):
    (tmp_path / "t.csv").write_text(content)
    with pytest.raises(InputError, match=cause):
        hpcpm.import_connectomes(R, tmp_path / "t.csv", ids=IDS)


@pytest.mark.parametrize(
    ("header", "value", "encoding"),
    [
        ("进食障碍诊断", "神经性厌食症", "gbk"),
        ("возраст", "Москва", "cp1251"),
        ("Größe µm", "Köln", "cp1252"),
    ],
)
def test_windows_code_pages(header, value, encoding, tmp_path):
    rows = "".join(f"{subject},{value}\r\n" for subject in IDS)
    (tmp_path / "t.csv").write_bytes(f"id,{header}\r\n{rows}".encode(encoding))
    assert hpcpm.import_connectomes(R, tmp_path / "t.csv")[header].values[0] == value


@pytest.mark.parametrize(
    ("content", "cause"), [("", "is empty"), ("id\n2\n", "end its name in .csv")]
)
def test_a_workbook_that_isnt_one(content, cause, tmp_path):
    (tmp_path / "t.xlsx").write_text(content)
    with pytest.raises(InputError, match=cause):
        hpcpm.import_connectomes(R, tmp_path / "t.xlsx", ids=IDS)


def test_columns_of_one_name_are_set_aside_and_lose_nothing(tmp_path):
    (tmp_path / "t.csv").write_text("id,date,iq,date\n2,May,101,June\n7,July,96,May\n")
    dataset = hpcpm.import_connectomes(R, tmp_path / "t.csv", ids=IDS)
    assert dataset["iq"].values.tolist() == [101, 96]
    assert "date" not in dataset
    assert dataset["date_2_of_several"].values.tolist() == ["June", "May"]
    assert "More than one column is named 'date'" in notes(dataset)


def test_every_call_takes_an_encoding(tmp_path):
    save = text(encoding="cp1250")
    table = save(people().assign(site="Łódź"), tmp_path)
    with pytest.raises(InputError, match=r"Can't read .*t\.csv: 'utf-8'"):
        hpcpm.import_connectomes(R, table, encoding="utf-8")
    with pytest.raises(InputError, match="should be an encoding"):
        hpcpm.import_connectomes(R, table, encoding="polish")
    for dataset in (
        hpcpm.import_connectomes(R, table, encoding="cp1250"),
        hpcpm.add_phenotypes(hpcpm.import_connectomes(R, ids=IDS), table, encoding="cp1250"),
        hpcpm.import_trials(save(trials().assign(site="Łódź"), tmp_path), encoding="cp1250"),
    ):
        assert set(dataset["site"].values) == {"Łódź"}


@given(
    st.lists(st.lists(st.floats(-1e6, 1e6), min_size=3, max_size=3), min_size=1, max_size=6),
    st.sampled_from([(",", "."), ("\t", "."), (";", ","), ("\t", ","), (" ", "."), (";", ".")]),
)
def test_numbers_come_back_exactly_or_are_asked_about(tmp_path_factory, rows, dialect):
    path = tmp_path_factory.mktemp("table") / "t.csv"
    table = pd.DataFrame(rows, columns=["a", "b", "c"])
    table.to_csv(path, index=False, sep=dialect[0], decimal=dialect[1])
    read = read_table(path)
    try:
        numbers = [read.strict_numbers(name).tolist() for name in table]
    except InputError as error:
        assert "decimal=" in str(error)
    else:
        assert numbers == table.T.to_numpy().tolist()


AWKWARD_NAMES = [
    *("a/b", "..", ".", "zarr.json", "c", "<b>x</b>", "$HOME", "年龄", "=1+1", "__x", "a\\b"),
    *("Age", "AGE", "x" * 300, "it's", "_ARRAY_DIMENSIONS", "/etc", "Connectivity", "7"),
]


def test_any_column_name_comes_back_as_it_was(tmp_path):
    table = people().assign(**{name: np.arange(7.0) + at for at, name in enumerate(AWKWARD_NAMES)})
    table.to_csv(tmp_path / "t.csv", index=False)
    (tmp_path / "deep").mkdir()
    hpcpm.import_connectomes(R, tmp_path / "t.csv", out=tmp_path / "deep" / "out.zarr")
    dataset = hpcpm.load(tmp_path / "deep" / "out.zarr")
    assert [name for name in dataset if name in table] == list(table)[1:]
    for name in AWKWARD_NAMES:
        np.testing.assert_array_equal(dataset[name], table[name])
    assert [path.name for path in (tmp_path / "deep").iterdir()] == ["out.zarr"]
    folders = [path.name.casefold() for path in (tmp_path / "deep" / "out.zarr").iterdir()]
    assert len(set(folders)) == len(folders)


@pytest.mark.parametrize("name", ["connectivity", "edge", "node", "node_x", "left_out"])
def test_a_name_of_ours_gets_a_suffix_and_a_note(name):
    dataset = hpcpm.import_connectomes(R, people().rename(columns={"age": name}))
    np.testing.assert_array_equal(dataset[f"{name}_column"], people()["age"])
    assert f"stored as '{name}_column'" in notes(dataset)

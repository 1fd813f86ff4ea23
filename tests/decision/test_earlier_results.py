"""Calls that build on a result: using its models, finding it finished, and extending it."""

import tarfile

import pandas as pd
import pytest
import xarray as xr
from distributed import Client

import hpcpm
from tests.decision import write_method_2 as released
from tests.decision.studies import SMOOTH
from tests.decision.write_method_2 import POWER, RECOVER

QUICK = {"algorithm": "robust"}


@pytest.fixture
def among_released(tmp_path, monkeypatch):
    with tarfile.open(released.ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


def assert_same_tables(one, other):
    for (name, table), expected in zip(
        hpcpm.tables(one).items(), hpcpm.tables(other).values(), strict=True
    ):
        pd.testing.assert_frame_equal(table, expected, check_exact=True, obj=name)


@pytest.mark.parametrize("name", ["mine", "daw2011"])
@pytest.mark.parametrize("call", ["recover", "power", "prior"])
def test_a_name_means_the_fits_own_model(small, tmp_path, call, name):
    mine, path = hpcpm.Model.from_record(SMOOTH.record() | {"name": name}), tmp_path / "fit.zarr"
    hpcpm.fit_twostep(small, ["onysk2020", mine], algorithm="robust", draws=0, out=path)
    run = {
        "recover": lambda model, **out: hpcpm.recover(
            path, models=model, **RECOVER, **QUICK, **out
        ),
        "power": lambda model, **out: hpcpm.power(path, model=model, **POWER, **QUICK, **out),
        "prior": lambda model, **out: hpcpm.fit_twostep(small, model, prior=path, draws=0, **out),
    }[call]
    by_name = run(name, out=tmp_path / "next.zarr")
    assert_same_tables(by_name, run(mine))
    assert_same_tables(by_name, run(mine, out=tmp_path / "next.zarr"))
    with pytest.raises(hpcpm.InputError, match=f"Its models are 'onysk2020', '{name}'"):
        run("mien")


@pytest.mark.parametrize("call", ["recover", "power", "prior"])
def test_a_population_can_be_spelt_either_way(small, tmp_path, call):
    def run(moments):
        given, out = {"beta": (0, 0.3), "rho": moments}, tmp_path / "result.zarr"
        if call == "prior":
            return hpcpm.fit_twostep(small, SMOOTH, prior=given, draws=0, out=out)
        if call == "power":
            return hpcpm.power(model=SMOOTH, population=given, out=out, **POWER)
        return hpcpm.recover(models=SMOOTH, population=given, out=out, **RECOVER)

    result = run({"variance": 2, "mean": 1})
    text = hpcpm.report(tmp_path / "result.zarr").read_text("utf-8")
    assert "rho (1, 2)" in text or call == "prior"
    assert result.attrs["options"]["prior" if call == "prior" else "population"]["rho"] == [1, 2]
    assert_same_tables(result, run([1, 2]))
    with pytest.raises(hpcpm.InputError, match="different run"):
        run([2, 1])


@pytest.mark.parametrize("name", ["recover", "power"])
def test_a_released_result_with_a_spelt_out_population_reports(among_released, name):
    assert "alpha (0, 1)" in hpcpm.report(name).read_text("utf-8")


@pytest.mark.parametrize("name", released.CALLS)
def test_a_released_result_is_returned_as_that_of_an_older_method(among_released, capsys, name):
    with pytest.warns(hpcpm.OlderMethodWarning):
        released.run(name)
    assert "finished already" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["formula", "cells", "prior", "earlier-prior"])
def test_the_robust_algorithm_gives_a_released_fits_numbers(among_released, name):
    """It starts from another typical population, and ends within its tolerance of them."""
    stored, fresh = (
        hpcpm.tables(name),
        hpcpm.tables(released.run(name, algorithm="robust", out=None)),
    )
    gaps = abs(fresh["estimates"].estimate - stored["estimates"].estimate) / stored["estimates"].sd
    assert gaps.median() < 0.02


@pytest.mark.parametrize(
    ("name", "change"),
    [("recover", {"population": {"alpha": (1, 1)}}), ("recover-fit", {"fit": "prior"})],
)
def test_a_released_recovery_from_another_population_is_another_run(among_released, name, change):
    with pytest.raises(hpcpm.InputError, match="different run"):
        released.run(name, **change)


@pytest.mark.parametrize(
    ("options", "idle"),
    [
        ({}, {"permutations": 7}),
        ({"prior": "flat"}, {"draws": 100, "algorithm": "plain"}),
    ],
)
def test_an_option_with_no_effect_makes_no_different_run(small, tmp_path, capsys, options, idle):
    first = hpcpm.fit_twostep(small, SMOOTH, out=tmp_path / "fit.zarr", **options)
    hpcpm.fit_twostep(small, SMOOTH, out=tmp_path / "fit.zarr", **options, **idle)
    assert "finished already" in capsys.readouterr().err
    assert_same_tables(first, hpcpm.fit_twostep(small, SMOOTH, **options, **idle))


@pytest.mark.parametrize(("by", "first"), [(None, 0), (None, 4), (["group", "condition"], 4)])
def test_more_permutations_extend_a_fit_by_the_new_shuffles(
    small, tmp_path, monkeypatch, by, first
):
    from hpcpm.decision.hierarchy import em
    from hpcpm.decision.shuffle_blocks import Shuffling

    shuffled, statistics = set(), Shuffling.statistics

    def watched(shuffling, cohort, baseline, scheme, shuffles):
        shuffled.update(shuffles)
        return statistics(shuffling, cohort, baseline, scheme, shuffles)

    monkeypatch.setattr(Shuffling, "statistics", watched)
    monkeypatch.setattr(em, "_MOST_ITERATIONS", 5)  # so that some refits don't converge
    # Workers in this process see both patches.
    with Client(processes=False, n_workers=1, threads_per_worker=1, dashboard_address=None) as here:
        options = {"formula": "group * condition + age", "by": by, "draws": 0, "client": here}
        options["algorithm"] = "robust"
        models, out = [SMOOTH, "onysk2020"], tmp_path / "fit.zarr"
        hpcpm.fit_twostep(small, models, permutations=first, out=out, **options)
        shuffled.clear()
        hpcpm.fit_twostep(small, models, permutations=9, out=out, **options)
        assert shuffled == set(range(first and first + 1, 10))
        fresh = hpcpm.fit_twostep(small, models, permutations=9, **options)
    assert_same_tables(out, fresh)
    assert hpcpm.tables(fresh)["effects"].unconverged.nunique() > 1
    xr.testing.assert_equal(hpcpm.load(out)["null"].dataset, fresh["null"].dataset)


def test_more_permutations_extend_a_sampled_fit(small, tmp_path, one_round):
    options, out = {"formula": "group * condition", "draws": 0}, tmp_path / "fit.zarr"
    hpcpm.fit_twostep(small, SMOOTH, permutations=4, out=out, **options)
    hpcpm.fit_twostep(small, SMOOTH, permutations=9, out=out, **options)
    assert_same_tables(out, hpcpm.fit_twostep(small, SMOOTH, permutations=9, **options))

"""``permutation_test``, against SciPy, scikit-learn and simulated truth."""

import importlib
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest
import xarray as xr
from distributed import Client, LocalCluster
from scipy import stats
from sklearn.model_selection import KFold, cross_val_score, permutation_test_score
from sklearn.neighbors import NearestCentroid

import hpcpm
from benchmarks.permutation import false_positive_rates
from hpcpm import InputError, permutation
from tests.engine.job_files import job_text
from tests.engine.stored_blocks import stored_blocks

pytestmark = pytest.mark.usefixtures("client")

RANDOM = np.random.default_rng(0)
IS_CASE = np.arange(24) < 9
SCORES = RANDOM.exponential(size=24) * np.where(IS_CASE, 1.6, 1)


def table_of(*arguments, **options):
    return hpcpm.tables(hpcpm.permutation_test(*arguments, **options))["tests"]


def assert_same_p(ours, theirs, shuffles, sides=1):
    """Within four standard errors of their difference."""
    tail = theirs / sides
    assert abs(ours - theirs) <= 4 * sides * np.sqrt(
        tail * (1 - tail) * sum(1 / n for n in shuffles)
    )


def dot():
    """Made here, so that workers needn't import this file."""
    return lambda data, labels: data @ labels


@pytest.mark.parametrize("alternative", ["greater", "less", "two-sided"])
def test_p_is_scipys_exact_one_with_a_skewed_null_with_ties_and_in_any_unit(alternative):
    def summaries(first, second):
        count = np.round(first).sum()
        return {"ratio": first.var() / second.var(), "count": count, "tiny": 1e-15 * count}

    def statistic(scores, is_case):
        return summaries(scores[is_case], scores[~is_case])

    scores, is_case = SCORES[4:16], IS_CASE[4:16]
    ours = table_of(statistic, scores, is_case, permutations=20_000, alternative=alternative)
    assert list(ours) == ["name", "observed", "null_mean", "p", "p_fwer", "p_fdr"]
    for row in ours.itertuples():
        theirs = stats.permutation_test(
            (scores[is_case], scores[~is_case]),
            lambda *groups, name=row.name: summaries(*groups)[name],
            n_resamples=np.inf,
            alternative=alternative,
        )
        assert row.observed == theirs.statistic
        assert row.null_mean == pytest.approx(theirs.null_distribution.mean(), rel=0.05, abs=0)
        assert_same_p(row.p, theirs.pvalue, [20_000], sides=1 + (alternative == "two-sided"))


def test_one_persons_two_rows_give_scipys_paired_test():
    before, after = SCORES[:10], SCORES[10:20]
    signs, person = np.repeat([1, -1], 10), np.tile(np.arange(10), 2)
    ours = table_of(dot(), SCORES[:20], signs, families=person, permutations=20_000)
    theirs = stats.permutation_test(
        [before - after], np.sum, permutation_type="samples", alternative="greater"
    )
    assert_same_p(ours["p"][0], theirs.pvalue, [20_000])


def test_a_cross_validated_score_is_tested_as_by_scikit_learn():
    labels, site = np.arange(40) % 2, np.arange(40) // 10
    features = np.random.default_rng(1).normal(size=(40, 3)) + 0.4 * labels[:, None]
    model, folds = NearestCentroid(), KFold(2)

    def accuracy(features, labels):
        return cross_val_score(model, features, labels, cv=folds).mean()

    result = hpcpm.permutation_test(accuracy, features, labels, permutations=200, sites=site)
    with pytest.warns(UserWarning, match="groups"):  # which the shuffles use, and not the folds
        score, null, p = permutation_test_score(
            model, features, labels, groups=site, cv=folds, n_permutations=200
        )
    ours = hpcpm.tables(result)["tests"].iloc[0]
    assert (ours["name"], ours["observed"]) == ("accuracy", score)
    assert_same_p(ours["p"], p, [200, 200])
    assert stats.ks_2samp(result["null/value"][:, 0].round(9), null.round(9)).pvalue > 0.001


def test_the_false_positive_rate_holds_with_families_and_sites_and_not_without():
    rates = false_positive_rates(studies=400)
    assert rates.loc["Given"].max() < 0.05 + 3 * np.sqrt(0.05 * 0.95 / 400)
    assert rates.loc["Given", "p"] > 0.02
    assert rates.loc["Left out"].min() > 0.1


def test_corrections_are_the_literal_ones():
    data = np.random.default_rng(2).normal(size=(5, 24)) * 10.0 ** np.arange(5)[:, None]
    data[0] += IS_CASE
    data[4] = np.nan
    result = hpcpm.permutation_test(dot(), data, IS_CASE, permutations=300)
    ours = hpcpm.tables(result)["tests"]
    z = stats.zscore(np.vstack([ours["observed"], result["null/value"]])[:, :4])
    np.testing.assert_allclose(ours["p_fwer"][:4], (z.max(axis=1)[:, None] >= z[0]).mean(axis=0))
    np.testing.assert_allclose(ours["p_fdr"][:4], stats.false_discovery_control(ours["p"][:4]))
    assert ours.iloc[4, 1:].isna().all()
    assert list(ours["name"]) == [f"statistic[{place}]" for place in range(5)]


def test_the_numbers_depend_on_no_block_cluster_or_extension(tmp_path, monkeypatch):
    def noisy(scores, is_case):
        return scores @ is_case + np.random.normal()  # noqa: NPY002

    def run(**options):
        families = np.arange(24) // 3
        return hpcpm.permutation_test(noisy, SCORES, IS_CASE, families=families, **options)

    whole = run(permutations=90)
    monkeypatch.setattr(permutation, "_SHORTEST_SECONDS", 1e-9)
    run(permutations=40, out=tmp_path / "out")
    xr.testing.assert_identical(run(permutations=90, out=tmp_path / "out"), whole)
    options = {"n_workers": 1, "threads_per_worker": 1, "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(**options) as cluster, Client(cluster) as theirs:
        xr.testing.assert_identical(run(permutations=90, client=theirs), whole)
    assert not run(permutations=90, seed=1)["null"].equals(whole["null"])


@pytest.mark.parametrize(("seconds", "sizes"), [(2e-5, {5000}), (0.01, {312, 313}), (60, {1})])
def test_blocks_are_sized_by_the_statistics_time(seconds, sizes):
    blocks = permutation._cut(range(1, 10_001), seconds, 1)
    assert {len(block.numbers) for block in blocks} == sizes
    assert [number for block in blocks for number in block.numbers] == list(range(1, 10_001))


def test_pandas_labels_are_shuffled_though_pandas_aligns_them():
    index = [f"s{number}" for number in range(24)]
    scores, labels = pd.Series(SCORES, index), pd.DataFrame({"case": IS_CASE}, index)
    ours = table_of(
        lambda x, y: x.groupby(y["case"], sort=False).sum(), scores, labels, permutations=50
    )
    plain = table_of(dot(), SCORES, IS_CASE, permutations=50)
    assert ours.set_index("name").loc["True", "null_mean"] == pytest.approx(plain["null_mean"][0])


def test_an_error_has_its_own_traceback_and_shuffle_and_loses_no_block(tmp_path, monkeypatch):
    monkeypatch.setattr(permutation, "_SHORTEST_SECONDS", 1e-9)
    good = hpcpm.permutation_test(dot(), SCORES, IS_CASE, permutations=3200)
    fatal, flaw = float(good["null/value"][2999, 0]), tmp_path / "flaw"

    def fragile(scores, is_case):
        if scores @ is_case == fatal and flaw.exists():
            raise ArithmeticError("no convergence")
        return scores @ is_case

    flaw.touch()
    with pytest.raises(ArithmeticError, match=r"on shuffle 3000\.") as caught:
        hpcpm.permutation_test(fragile, SCORES, IS_CASE, permutations=3200, out=tmp_path / "out")
    assert caught.match(r'test_permutation.py", line \d+, in fragile\n +raise ArithmeticError\(')
    assert len(stored_blocks(tmp_path, "shuffles")) >= 26
    flaw.unlink()
    done = hpcpm.permutation_test(fragile, SCORES, IS_CASE, permutations=3200, out=tmp_path / "out")
    np.testing.assert_array_equal(done["null/value"], good["null/value"])


def test_a_changed_function_is_refused_but_one_that_never_ran_stands_in_no_way(tmp_path):
    def run(power, **options):
        return table_of(lambda x, y: x**power @ y, SCORES, IS_CASE, out=tmp_path / "out", **options)

    with pytest.raises(TypeError, match="on the real data"):
        run("two")
    pd.testing.assert_frame_equal(run(2), run(2))
    with pytest.raises(InputError, match=r"different run.*the statistic"):
        run(3)
    with pytest.raises(InputError, match="version was None"):
        run(2, version="new atlas")


def test_a_shuffle_with_no_value_counts_against_the_real_data():
    with pytest.warns(hpcpm.DesignWarning, match=r"NaN in \d+ of 99 shuffles"):
        ours = table_of(
            lambda x, y: x @ y if y[0] else np.nan, 1.0 * IS_CASE, IS_CASE, permutations=99
        )
    assert ours["p"][0] == ours["p_fwer"][0] > 0.4


LOCK = threading.Lock()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"statistic": "mean"}, "name one as 'analysis.py:accuracy'"),
        ({"statistic": "nowhere.py:mean"}, "Can't read"),
        ({"statistic": lambda x, y: None}, "it gave a NoneType"),
        ({"statistic": lambda x, y: np.nan}, "NaN or empty"),
        ({"statistic": lambda x, y: x[y][: 1 + y[0]]}, "another number of values"),
        ({"statistic": lambda x, y: np.negative(x, out=x, where=y)}, "changes `data`"),
        ({"statistic": lambda x, y: np.ones(10**6)}, "at most 267 permutations"),
        ({"statistic": lambda x, y: LOCK}, "doesn't pickle"),
        ({"labels": "diagnosis"}, "need a store"),
        ({"labels": 3}, "must be an array"),
        ({"sites": IS_CASE}, "No shuffle is possible"),
        ({"sites": [1, 2]}, "`sites` has 2 values, for 24 rows"),
        ({"families": "family"}, "only of a store"),
    ],
)
def test_bad_input_is_named(changes, cause):
    with pytest.raises(InputError, match=cause):
        hpcpm.permutation_test(**{"statistic": dot(), "data": SCORES, "labels": IS_CASE} | changes)


def test_a_statistic_that_crashes_python_is_an_error_and_not_our_end():
    with pytest.raises(hpcpm.RunError, match="ended by a signal: Killed"):
        hpcpm.permutation_test(lambda *_: os.kill(os.getpid(), signal.SIGKILL), SCORES, IS_CASE)


def test_a_store_of_trials_keeps_each_subjects_sessions_together():
    trials = hpcpm.simulate_trials(8, 10)

    def mixed(trials, group):
        return max(len(set(group[trials["subject"] == own])) for own in trials["subject"].values)

    result = hpcpm.permutation_test(mixed, trials, "group", permutations=20)
    assert (result["null/value"] == 1).all()
    assert (result.attrs["rows"], result.attrs["families"]) == (16, 8)


def test_a_job_file_tests_a_function_in_a_file_on_a_store_and_reports_it(tmp_path):
    people = hpcpm.simulate_connectomes(40, 6, out=tmp_path / "data.zarr")
    mood, site = np.where(np.arange(40) < 3, np.nan, people["score"]), people["site"].values
    table = pd.DataFrame({"subject": people["subject"], "mood": mood})
    hpcpm.add_phenotypes(tmp_path / "data.zarr", table)
    (tmp_path / "my_weights.py").write_text("def weigh(labels): return labels")
    (tmp_path / "analysis.py").write_text(
        "import my_weights\n"
        "def slope(edges, mood): return {'<b>': my_weights.weigh(mood) @ edges[:, 0], 'c': 1}"
    )
    step = {"statistic": "analysis.py:slope", "data": "data.zarr", "labels": "Mood", "out": "out"}
    (job := tmp_path / "job.toml").write_text(
        job_text({"call": "permutation_test"} | step, reports=True)
    )

    ours = hpcpm.tables(hpcpm.run(job))["tests"]
    edges = people["connectivity"].values[3:, 0]
    by_hand = table_of(dot(), edges, mood[3:], sites=site[3:])
    assert ours.iloc[0, 1:4].tolist() == pytest.approx(by_hand.iloc[0, 1:4].tolist())
    page = (tmp_path / "out.html").read_text()
    assert "Left out 3 of 40 subjects" in page and f"each of {len(set(site))} sites" in page
    assert "&lt;b&gt;" in page and "<b>" not in page
    assert (tmp_path / "out-files/figures/null.svg").exists()

    del sys.modules["my_weights"]
    (tmp_path / "my_weights.py").write_text("def weigh(labels): return -labels")
    with pytest.raises(InputError, match="different run"):
        hpcpm.run(job)


def test_workers_never_run_another_version_of_an_imported_module(tmp_path, monkeypatch):
    def run(**options):
        return table_of(module.statistic, None, IS_CASE, permutations=2, **options)["observed"][0]

    monkeypatch.syspath_prepend(tmp_path)
    (file := tmp_path / "edited.py").write_text("def statistic(*_): return 1")
    module = importlib.import_module("edited")
    options = {"n_workers": 1, "threads_per_worker": 1, "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(**options) as cluster, Client(cluster) as lasting:
        assert run(client=lasting) == 1
        file.write_text("def statistic(*_): return 22")
        with pytest.raises(InputError, match="has changed since this session imported it"):
            run(client=lasting)
        importlib.reload(module)
        assert run(client=lasting) == 22
    file.write_text("def statistic(*_): return open(__file__, 'a').write('#')")
    importlib.reload(module)
    with pytest.raises(InputError, match="was changed while its statistic was being tested"):
        run()


UNGUARDED = """
import os, pathlib, time
import hpcpm

def statistic(data, labels):
    print("a line of my own")
    if list(labels) != data:
        pathlib.Path(f"{os.getpid()}.pid").touch()
        time.sleep(0.2 if len(list(pathlib.Path().glob("*.pid"))) < 2 else 600)
    return 1

with hpcpm.connect(workers=2):
    hpcpm.permutation_test(statistic, list(range(20)), range(20))
"""


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL], ids=str)
def test_workers_are_processes_with_no_socket_that_need_no_guard_and_end_with_us(tmp_path, ending):
    (tmp_path / "script.py").write_text(UNGUARDED)
    environment = os.environ | {
        "TMPDIR": str(tmp_path),
        "PYTHONPATH": str(Path(__file__).parents[1]),
    }
    command = ["env", "--default-signal", sys.executable, "script.py"]
    run = subprocess.Popen(command, cwd=tmp_path, env=environment, stderr=subprocess.DEVNULL)
    try:
        while len(ids := [int(file.stem) for file in tmp_path.glob("*.pid")]) < 2:
            assert run.poll() is None
            time.sleep(0.1)
        workers = [psutil.Process(own) for own in ids]
        assert [(own.ppid(), own.net_connections("all")) for own in workers] == [(run.pid, [])] * 2
        run.send_signal(ending)
        assert run.wait(60) == -ending
        deadline = time.monotonic() + 60
        while any(own.is_running() and own.num_threads() > 1 for own in workers):
            assert time.monotonic() < deadline
            time.sleep(0.1)
    finally:
        run.kill()

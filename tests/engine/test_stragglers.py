"""Late blocks on a user's own cluster, whose two "nodes" are addresses of this machine."""

import logging
import threading
import uuid
from contextlib import contextmanager

import numpy as np
import pytest
from distributed import Client, Scheduler, SpecCluster, get_worker

import hpcpm
from hpcpm.compiling import kept_code
from hpcpm.engine import limits, sweep
from hpcpm.engine.dask_internals import PrivateWorker
from hpcpm.engine.failures import Failed
from hpcpm.engine.progress import Board, Tally
from hpcpm.engine.stragglers import Stragglers
from hpcpm.engine.sweep import fan_out
from tests.engine.toy_blocks import draw, expected, parts

GOOD, BAD = "127.0.0.1", "127.0.0.2"


@contextmanager
def cluster_on(*hosts):
    options = {"nthreads": 1, "memory_limit": 0}
    workers = {host: {"cls": PrivateWorker, "options": options | {"host": host}} for host in hosts}
    scheduler = {"cls": Scheduler, "options": {"host": GOOD, "dashboard_address": f"{GOOD}:0"}}
    with SpecCluster(workers, scheduler) as cluster, Client(cluster) as client:
        yield client


def assert_each_came_once(results, count):
    results = sorted(results, key=lambda result: result[0].number)
    np.testing.assert_array_equal([arrays["value"] for _, arrays in results], expected(count))


@pytest.mark.parametrize("threads_for_a_block", [128, 0.5], ids=["single", "bundled"])
def test_the_blocks_of_a_hung_node_run_elsewhere(monkeypatch, caplog, threads_for_a_block):
    monkeypatch.setattr(limits, "LATE_SECONDS", 1.5)
    monkeypatch.setattr(sweep, "_THREADS_FOR_A_BLOCK", threads_for_a_block)
    mended = threading.Event()

    def work(_, part):
        mended.wait(None if BAD in get_worker().address else 0.01)
        return draw({}, part)

    # These workers are in our process, and an Event doesn't pickle.
    monkeypatch.setattr("hpcpm.engine.block_runner.pickled_for_tracebacks", lambda _: b"")
    with cluster_on(GOOD, BAD) as client:
        try:
            assert_each_came_once(fan_out(client, "toy", work, None, parts(30)), 30)
        finally:
            mended.set()
    assert f"Avoiding the node {BAD}: a block of toy hung there" in caplog.text


@pytest.mark.parametrize("usual", [0.1, 7, 30, 3600])
def test_a_hung_block_is_delayed_by_at_most_three_usual_times_or_a_minute(usual):
    """In simulated time, with a look each second. The copy runs as long as the block would have."""
    stragglers, waited = Stragglers(None, Board()), 0
    stragglers.heard_from("healthy", usual)
    while not stragglers.late:
        stragglers.look(["hung"], 1)
        waited += 1
    assert 2 * usual < waited <= max(3 * usual, 60)


def test_blocks_that_a_worker_hands_back_or_fails_behind_are_not_lost(client, monkeypatch):
    monkeypatch.setattr(sweep, "_THREADS_FOR_A_BLOCK", 0.25)
    kept = []
    with pytest.raises(ZeroDivisionError, match="part-5"):
        for part, _ in fan_out(client, "toy", draw, {"faulty": 5}, parts(40)):
            kept.append(part.number)
    assert set(kept) >= set(range(5))
    monkeypatch.setattr(limits, "BUNDLE_SECONDS", 0)
    assert_each_came_once(fan_out(client, "toy", draw, {}, parts(40)), 40)


def test_a_missing_file_is_a_nodes_fault_only_if_it_is_here(tmp_path):
    with pytest.raises(hpcpm.InputError, match="There is no store") as caught:
        hpcpm.load(tmp_path / "data")
    failure = Failed.for_another_process(caught.value)
    assert not failure.is_the_nodes_fault()
    (tmp_path / "data").mkdir()
    assert failure.is_the_nodes_fault()


def test_a_long_wait_is_told_of_again_and_again_and_has_no_false_estimate(client, monkeypatch):
    monkeypatch.setattr(limits, "SILENCE_SECONDS", 0.1)
    said, enough = [], threading.Event()

    def listen(record):
        said.append(record.getMessage())
        if len(said) == 3:
            enough.set()

    monkeypatch.setattr(logging.getLogger("hpcpm"), "filters", [listen])
    list(fan_out(client, "toy", lambda *_: {"told": enough.wait(60)}, None, parts(1)))
    assert all(
        line.startswith("toy: 0 of 1 blocks, and none has finished for") for line in said[:3]
    )
    assert enough.is_set()

    tally = Tally("toy", total=100, done=97)
    tally.advance(), tally.advance()
    tally.is_stalled = True
    assert (str(tally), tally.seconds_left()) == ("toy: 99 of 100 blocks, and none lately", None)


def test_a_wait_for_the_compiler_is_told_of_as_that(client, monkeypatch):
    monkeypatch.setattr(limits, "SILENCE_SECONDS", 0.1)
    calm = "toy: 0 of 1 blocks, and compiling the code. That is needed only once"
    told = threading.Event()

    def listen(record):
        if record.getMessage().startswith(calm):
            told.set()

    def compile_slowly(*_):
        return {"told": kept_code(lambda: bytes([told.wait(20)]), uuid.uuid4().hex)[0]}

    monkeypatch.setattr(logging.getLogger("hpcpm"), "filters", [listen])
    ((_, arrays),) = fan_out(client, "toy", compile_slowly, None, parts(1))
    assert arrays["told"]

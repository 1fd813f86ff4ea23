import functools
import re
import tomllib

import pytest

import hpcpm
from hpcpm.catalogue import find_call
from tests.decision.studies import ROOT, run_examples

JOBS = sorted((ROOT / "jobs").glob("twostep-*.toml"))
# Every step runs as it is written, but for how much of it there is.
SMALLER = {
    "fit_twostep": {"permutations": 3, "draws": 50},
    "recover": {"runs": 1, "subjects": 8, "draws": 0},
    "power": {"runs": 10, "subjects": [8]},
}


def estimate_of(name, options):
    call = find_call(name)
    return call.check(call.parse(options))


def shrunk(job):
    steps = re.split(r"(?=\[\[steps]])", job)
    for place, step in enumerate(steps[1:], 1):
        for key, value in SMALLER.get(tomllib.loads(step)["steps"][0]["call"], {}).items():
            step = re.sub(rf"(?m)^{key} = .*\n", "", step).replace("\n", f"\n{key} = {value}\n", 1)
        steps[place] = step
    return "".join(steps)


@pytest.mark.parametrize("job", JOBS, ids=lambda job: job.stem)
def test_each_job_runs_on_simulated_trials(job, tmp_path):
    hpcpm.simulate_trials(16, 60, out=tmp_path / "data" / "trials.zarr")
    (copy := tmp_path / "jobs" / job.name).parent.mkdir()
    copy.write_text(shrunk(job.read_text()))
    assert len(next(iter(hpcpm.tables(hpcpm.run(copy)).values())))
    for step in tomllib.loads(job.read_text())["steps"]:
        keys = {
            key: copy.parent / step[key] if key in ("data", "fit") else step[key] for key in step
        }
        del keys["out"]
        estimate = estimate_of(keys.pop("call"), keys)
        assert estimate.work


def test_checking_a_simulation_sees_that_its_place_is_taken(tmp_path):
    hpcpm.simulate_connectomes(10, 5, out=(out := tmp_path / "data.zarr"))
    with pytest.raises(hpcpm.InputError, match="already holds connectomes, not trials"):
        estimate_of("simulate_trials", {"out": out})


@pytest.mark.parametrize("page", ["two-step.md", "group-tests.md", "sampling.md"])
def test_the_docs_examples_run(page, monkeypatch):
    for name, smaller in SMALLER.items():
        call = getattr(hpcpm, name)
        shorter = functools.wraps(call)(
            lambda *a, call=call, less=smaller, **k: call(*a, **k | less)
        )
        monkeypatch.setattr(hpcpm, name, shorter)
    assert len(run_examples(page)["table"])

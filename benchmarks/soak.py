"""Do random faults change a result, or leave a job or a key behind?

Job files run one after another on a private SLURM, by ``run`` and ``submit`` in turn, while workers
and drivers are killed and stopped, nodes cut off, jobs cancelled and the controller restarted. Each
result must equal that of an undisturbed local run. The statistic mostly sleeps. It needs root.

    python -m benchmarks.soak [--minutes 30] [--seed 0] [--write]
"""

import argparse
import os
import random
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
import xarray as xr

import hpcpm
from benchmarks.pages import show_table

PRIVATE_SLURM = Path(__file__).parents[1] / "deploy/private-slurm"
NODES = ("n1", "n2", "n3", "n4")
STATISTIC = """
import os, time

def covariance(edges, score):
    time.sleep(0.2 * ("SLURM_JOB_ID" in os.environ))
    return (score - score.mean()) @ edges[:, :3]
"""
JOB = """
reports = false
cluster = {{ kind = "slurm", jobs = 3, cores = 1, job_cpu = 4, walltime = "5" }}
[[steps]]
call = "permutation_test"
statistic = "statistic.py:covariance"
data = "data.zarr"
labels = "score"
permutations = 1500
seed = {number}
out = "{number}.zarr"
"""
SECONDS_BETWEEN_FAULTS = 20


class Site:
    def __init__(self, folder, seed):
        self.slurm, self.home, self.random = folder / "slurm", folder / "home", random.Random(seed)
        self.home.mkdir()
        self.log = (folder / "log").open("w")
        self.faults, self.restarts = Counter(), 0
        self.environment = os.environ | {
            "HOME": str(self.home),
            "TMPDIR": str(self.home),
            "PYTHONPATH": str(PRIVATE_SLURM.parents[1]),
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        }

    def run(self, *command):
        """On the login node, whose process list has nothing of the machine's own."""
        command = [PRIVATE_SLURM, "run", self.slurm, *map(str, command)]
        options = {"cwd": self.home, "env": self.environment, "text": True, "stderr": self.log}
        return subprocess.run(command, stdout=subprocess.PIPE, **options)

    def note(self, text):
        print(f"[{time.strftime('%X')}] {text}", file=self.log, flush=True)

    def process(self, *marks):
        """One of this SLURM's Pythons whose command has one of these texts."""
        found = []
        daemons = psutil.Process(int((self.slurm / "unshare.pid").read_text()))
        for own in daemons.children(recursive=True) + psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                command = " ".join(own.cmdline())
                if "python" in command.partition(" ")[0] and any(map(command.count, marks)):
                    found.append(own)
        return self.random.choice(found)

    def job(self):
        return self.random.choice(self.run("squeue", "-h", "-o", "%i").stdout.split())

    def pause(self):
        time.sleep(self.random.uniform(5, 70))

    def kill_worker(self):
        self.process("spawn_main").kill()

    def kill_driver(self):
        self.process("hpcpm.jobs.driver", "hpcpm run").kill()

    def stop_worker(self):
        self.process("spawn_main").send_signal(signal.SIGSTOP)  # and never woken

    def stop_driver(self):
        (driver := self.process("hpcpm.jobs.driver", "hpcpm run")).suspend()
        parent = driver.parent()  # nsenter stops with its child
        self.pause()
        parent.resume()
        driver.resume()

    def suspend_job(self):
        self.run("scontrol", "suspend", job := self.job())
        self.pause()
        self.run("scontrol", "resume", job)

    def cancel_job(self):
        self.run("scancel", self.job())

    def cut_off_node(self):
        self.run("ip", "link", "set", node := self.random.choice(NODES), "down")
        self.pause()
        self.run("ip", "link", "set", node, "up")

    def restart_controller(self):
        self.run("kill", (self.slurm / "slurmctld.pid").read_text().strip())
        self.pause()
        self.run("slurmctld")

    def disturb(self, calm):
        """Faults overlap, but never two of a kind."""
        kinds = [self.kill_worker, self.kill_driver, self.stop_worker, self.stop_driver]
        kinds += [self.suspend_job, self.cancel_job, self.cut_off_node, self.restart_controller]
        threads = {}
        while not calm.wait(self.random.expovariate(1 / SECONDS_BETWEEN_FAULTS)):
            kind = self.random.choice(kinds)
            if kind not in threads or not threads[kind].is_alive():
                threads[kind] = threading.Thread(target=self.strike, args=[kind])
                threads[kind].start()
        for thread in threads.values():
            thread.join()

    def strike(self, fault):
        self.note(fault.__name__)
        with suppress(IndexError, psutil.Error):  # there was nothing to strike
            fault()
            self.faults[fault.__name__] += 1

    def finish(self, job, is_submitted):
        """Give the command again whenever its driver was killed, and only then."""
        wait = f"import hpcpm; hpcpm.submit({job!r}).result()"
        while True:
            self.note(f"{'submit' if is_submitted else 'run'} {job}")
            command = (sys.executable, "-c", wait) if is_submitted else ("hpcpm", "run", job)
            if not (status := self.run(*command).returncode):
                return
            was_killed = status in (-signal.SIGKILL, 128 + signal.SIGKILL)
            if is_submitted:
                record = (self.home / f"{job}.run/record.json").read_text()
                was_killed = '"state": "failed"' not in record
            assert was_killed, f"{job} failed by itself"
            self.restarts += 1


def soak(site, minutes):
    (site.home / "statistic.py").write_text(STATISTIC)
    hpcpm.simulate_connectomes(40, 10, out=site.home / "data.zarr")
    calm, count = threading.Event(), 0
    (disturber := threading.Thread(target=site.disturb, args=[calm])).start()
    (timer := threading.Timer(60 * minutes, calm.set)).start()
    try:
        while not calm.is_set():
            (site.home / f"{count}.toml").write_text(JOB.format(number=count))
            site.finish(f"{count}.toml", is_submitted=count % 2)
            count += 1
    finally:
        timer.cancel()
        calm.set()
        disturber.join()
    for number in range(count):
        inputs = site.home / "statistic.py:covariance", site.home / "data.zarr", "score"
        expected = hpcpm.permutation_test(*inputs, permutations=1500, seed=number)
        xr.testing.assert_identical(hpcpm.load(site.home / f"{number}.zarr"), expected)
    jobs = site.run("squeue", "-h", "--states=PENDING,RUNNING,SUSPENDED").stdout.splitlines()
    keys = list(site.home.rglob("*.pem"))
    print(f"Faults: {dict(site.faults)}. {site.restarts} killed drivers were resumed.")
    row = {"Minutes": f"{minutes:g}", "Faults": site.faults.total()}
    row |= {"Identical results": f"{count} of {count}", "Jobs left": len(jobs)}
    show_table("soak", [row | {"Keys left": len(keys)}])
    assert not jobs and not keys, (jobs, keys)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--write", action="store_true", help="put the results in the manual")
    options = parser.parse_args()
    site = Site(Path(tempfile.mkdtemp(prefix="soak-")), options.seed)
    print(f"What happens goes to {site.log.name}.", flush=True)
    subprocess.run([PRIVATE_SLURM, "start", site.slurm], check=True)
    try:
        soak(site, options.minutes)
    finally:
        subprocess.run([PRIVATE_SLURM, "stop", site.slurm], check=True)


if __name__ == "__main__":
    main()

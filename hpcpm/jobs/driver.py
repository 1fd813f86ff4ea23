"""What a submitted job runs: the job file's steps, handed on to a new job at the time limit."""

import os
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

from hpcpm.console import logger
from hpcpm.engine.slurm import allocation, commands
from hpcpm.engine.slurm.run_folder import RunFolder
from hpcpm.jobs.running import parse_job

# How long before its time limit a driver hands over.
_MARGIN_SECONDS = 120
# The run fails when this many drivers in a row end at the same count of blocks.
_MOST_FRUITLESS_DRIVERS = 3


def drive(folder: RunFolder) -> None:
    if not folder.should_be_running():
        return
    job_id = os.environ["SLURM_JOB_ID"]
    logger.info(f"Driver job {job_id} has started.")
    threading.Thread(target=_hand_over_in_time, args=(folder, job_id), daemon=True).start()
    with folder.recording_failure():
        record = folder.read()
        job = parse_job(folder.job, record["text"], record["options"], settled=True)
        job.run(submitted=True)


def _seconds_left(folder: RunFolder, job_id: str) -> float:
    while True:
        with suppress(commands.SlurmError, StopIteration, ValueError):
            ours = next(job for job in folder.drivers() if job.id == job_id)
            return commands.seconds_of(ours.time_left)
        time.sleep(10)


def _hand_over_in_time(folder: RunFolder, job_id: str) -> None:
    left = _seconds_left(folder, job_id)
    margin = min(_MARGIN_SECONDS, left / 4)
    while left > margin:  # asked again, because an administrator can change the limit
        time.sleep(min(left - margin, 3600))
        left = _seconds_left(folder, job_id)
    if not folder.should_be_running():
        return
    record = folder.read()
    reached = [record.get("step"), record.get("counts")]
    is_stuck = reached == record.get("reached") and not record.get("waits_for_slurm")
    fruitless = record.get("fruitless", 0) + 1 if is_stuck else 0
    folder.update(reached=reached, fruitless=fruitless)
    if fruitless + 1 >= _MOST_FRUITLESS_DRIVERS:
        _give_up(folder, f"{reached[0]} got no further in {fruitless + 1} jobs.")
    else:
        _carry_on(folder, record["script"], job_id, margin)
    allocation.release_all()
    os._exit(0)  # the main thread may be deep in a step, and all that it finished is stored


def _carry_on(folder: RunFolder, script: str, job_id: str, seconds: float) -> None:
    try:
        try:
            successor = folder.submit_driver(script, job_id, seconds=0)
        except commands.SlurmError:
            allocation.release_all()  # under a limit on submitted jobs, our workers hold the places
            successor = folder.submit_driver(script, job_id, seconds / 2)
        logger.info(f"The time limit is near. The run carries on in job {successor}.")
    except commands.SlurmError as refusal:
        try:
            logger.info("The time limit is near, and SLURM takes no new job. Requeueing this one.")
            commands.requeue(job_id)
        except commands.SlurmError:
            _give_up(folder, f"SLURM refuses a job to carry on in: {refusal}")


def _give_up(folder: RunFolder, why: str) -> None:
    advice = "Submit it again with a longer `driver_walltime`."
    folder.update(state="failed", error=f"The driver reached its time limit. {why} {advice}")


if __name__ == "__main__":
    try:
        drive(RunFolder(Path(sys.argv[1])))
    except Exception as error:
        # The message may name a subject, so it stays out of the log.
        sys.exit(f"The run failed with {type(error).__name__}. `hpcpm status` says why.")

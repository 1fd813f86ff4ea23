"""Does one driver keep 2,048 workers busy on the paper's CPM job with a million permutations?

The job's real blocks go through the real sweep, scheduler, TLS and block files. The workers are
real Dask workers too, in a second process, but each sleeps for as long as its block would
compute, and returns the arrays of a block that was computed beforehand.

    python -m benchmarks.cluster [--workers 2048] [--rounds 20] [--folder SHARED_STORAGE] [--write]
"""

import argparse
import asyncio
import gc
import logging
import multiprocessing
import resource
import sys
import tempfile
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import dask
import numpy as np
from distributed import SpecCluster

from benchmarks.pages import show_table
from hpcpm.engine import block_runner, dask_internals
from hpcpm.engine.progress import Board
from hpcpm.engine.slurm.keys import new_keys


def paper_job():
    """The grid, and the seconds and arrays of a block with the real data and of one without."""
    import hpcpm
    from hpcpm.calls import Options
    from hpcpm.connectome import blocks
    from hpcpm.connectome.plan import Planner

    outcomes = ["body_image", "binge", "compensatory"]
    with tempfile.TemporaryDirectory() as folder, block_runner.one_thread_each():
        hpcpm.simulate_connectomes(660, 268, outcomes=outcomes, out=(data := Path(folder) / "data"))
        options = hpcpm.cpm.call.parse({"data": data, "outcomes": outcomes, "null_repeats": "all"})
        study = Planner(Options(**dict(options)))
        plans, samples = study.plans_reading(*study.arms, study.connectomes.sources), {}
        grid = blocks.cut_into_blocks(plans, range(1_000_001))
        for block in (grid[0], grid[0], grid[1]):  # the first also compiles, and reads the edges
            began = time.process_time()
            arrays = blocks.score_block(plans, block)
            samples[0 in block.shuffles] = time.process_time() - began, arrays
    return grid, samples


def pretend(samples, block):
    seconds, arrays = samples[0 in block.shuffles]
    began = block_runner.time.monotonic()
    block_runner.time.owed += seconds
    return {**arrays, "busy": np.array([began, began + seconds])}


class SleepingThreadPoolExecutor(ThreadPoolExecutor):
    """Runs a task at once, by a clock that its blocks move on, and then holds its result back.

    Thousands of threads that really slept would spend this machine's cores on waking each other.
    """

    owed = 0

    def monotonic(self):
        return time.monotonic() + self.owed

    def submit(self, task, *arguments):
        loop, future = asyncio.get_running_loop(), Future()

        def run():
            self.owed = 0
            result = task(*arguments)
            loop.call_soon_threadsafe(loop.call_later, self.owed, future.set_result, result)

        super().submit(run)
        return future


def host_workers(address, security, count, scratch):
    async def serve():
        options = {"nthreads": 1, "memory_limit": 0, "host": "127.0.0.1", "security": security}
        options["executor"] = block_runner.time = SleepingThreadPoolExecutor(1)

        async def start():
            worker = await dask_internals.PrivateWorker(address, local_directory=scratch, **options)
            # On a cluster each has a core for its own timers. Those that reach the driver stay.
            for name, timer in worker.periodic_callbacks.items():
                if name not in ("heartbeat", "keep-alive"):
                    timer.stop()
            return worker

        workers = []
        while len(workers) < count:
            workers += await asyncio.gather(
                *(start() for _ in range(min(64, count - len(workers))))
            )
        await asyncio.gather(*(worker.finished() for worker in workers))

    logging.disable()
    gc.disable()  # it would search thousands of workers' objects, and hold up them all
    with dask.config.set(dask_internals.CALM):
        asyncio.run(serve())


@contextmanager
def simulated_cluster(workers, scratch):
    security = new_keys(Path(scratch))
    options = {"board": Board(), "host": "127.0.0.1", "protocol": "tls", "security": security}
    scheduler = {"cls": dask_internals.PrivateScheduler, "options": options}
    dask_internals.quieten()
    with dask.config.set(dask_internals.CALM):
        cluster = SpecCluster(scheduler=scheduler, security=security, silence_logs="critical")
    arguments = cluster.scheduler_address, security, workers, scratch
    host = multiprocessing.get_context("spawn").Process(target=host_workers, args=arguments)
    with dask_internals.owning_client(cluster) as client:
        host.start()
        try:
            while len(cluster.scheduler.running) < workers and host.is_alive():
                time.sleep(0.5)
            yield client
        finally:
            logging.disable()  # Dask would tell of each of thousands of workers
            try:
                client.close()
            finally:
                host.kill()


def sweep(client, folder, name, samples, blocks):
    """Each block's (start, end) on its worker, and the driver's wall and CPU seconds."""
    from hpcpm.engine.analysis import Run
    from hpcpm.store.results import PassingStore

    run = Run(PassingStore(folder), client, ExitStack())
    began = np.array([time.perf_counter(), time.process_time()])
    stored = run.sweep(name, pretend, samples, blocks)
    wall, cpu = np.array([time.perf_counter(), time.process_time()]) - began
    return np.array([arrays["busy"] for _, arrays in stored]), wall, cpu


def seconds_to_write(folder, arrays, count=200):
    from hpcpm.store.blocks import open_sweep

    files, began = open_sweep(folder, "writes", count), time.perf_counter()
    for number in range(count):
        files.write(str(number), arrays)
    return (time.perf_counter() - began) / count


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--workers", type=int, default=2048)
    parser.add_argument("--rounds", type=int, default=20, help="blocks for each worker")
    parser.add_argument("--folder", help="where to write the blocks")
    parser.add_argument("--write", action="store_true", help="put the results in the manual")
    options = parser.parse_args()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))

    sys.stdout.reconfigure(line_buffering=True)
    grid, samples = paper_job()
    seconds, arrays = samples[False]
    size = sum(array.nbytes for array in arrays.values())
    print(f"The job: {len(grid):,} blocks of {seconds:.2f} s and {size / 1e3:.0f} kB.")
    blocks = grid[: options.workers * options.rounds]
    with (
        tempfile.TemporaryDirectory(dir=options.folder) as folder,
        simulated_cluster(options.workers, folder) as client,
    ):
        busy, wall, cpu = sweep(client, Path(folder), "slice", samples, blocks)
        files = len(list(Path(folder, "slice").iterdir()))
        write = seconds_to_write(Path(folder), arrays)

        # Under way: from the end of the first round until the last two rounds begin.
        start, end = busy[:, 0].min() + seconds, np.sort(busy[:, 0])[-2 * options.workers]
        share = np.diff(busy.clip(start, end)).sum() / (options.workers * (end - start))
        whole = np.diff(busy).sum() / (options.workers * wall)
        row = {
            "Workers": f"{options.workers:,}",
            "Busy once all had work": f"{share:.1%}",
            "Busy from start to end": f"{whole:.0%} of {wall:.0f} s",
            "The driver's time for a block": f"{1e3 * cpu / len(blocks):.2f} ms",
            "Workers that it could feed": f"{seconds * len(blocks) / cpu:,.0f}",
            "Files": files,
        }
        show_table("driver", [row])
        print(f"Writing a block takes {1e3 * write:.2f} ms.")


if __name__ == "__main__":
    main()

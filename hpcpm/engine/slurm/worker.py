"""What a worker job runs: ``dask worker``, with our worker class and a private scratch folder."""

import argparse
import logging
import os
import sys
import tempfile
from pathlib import Path

from hpcpm.engine.processes import ONE_THREAD
from hpcpm.engine.tls import keep_errors_apart

# A worker holds no results to spill, so one that paused for memory would never go on.
_NEVER_PAUSE = {f"distributed.worker.memory.{step}": False for step in ("target", "spill", "pause")}


def main() -> None:
    # These override the login shell's, and must be set before NumPy is imported.
    os.environ.update(ONE_THREAD)
    os.environ.setdefault("DASK_LOGGING__DISTRIBUTED", "warning")
    os.umask(0o077)
    keep_errors_apart()

    import dask
    from distributed.cli.dask_worker import main as dask_worker

    from hpcpm.engine.dask_internals import CALM

    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--local-directory", type=os.path.expandvars, default=tempfile.gettempdir())
    ours, others = parser.parse_known_args()
    parent = Path(ours.local_directory).expanduser()
    parent.mkdir(parents=True, exist_ok=True)
    logging.getLogger("distributed.nanny").setLevel(logging.INFO)  # it says how a worker died
    dask.config.set(CALM | _NEVER_PAUSE)
    with tempfile.TemporaryDirectory(prefix="hpcpm-", dir=parent) as scratch:
        worker_class = "--worker-class=hpcpm.engine.dask_internals.PrivateWorker"
        try:
            dask_worker([*others, worker_class, "--no-dashboard", f"--local-directory={scratch}"])
        except SystemExit as ending:
            if isinstance(ending.__context__, TimeoutError):  # of which Dask says nothing
                sys.exit(
                    f"The workers didn't reach the scheduler at {others[0]} in time. Try another "
                    "`interface`, a longer `death_timeout`, or `submit`."
                )
            raise


if __name__ == "__main__":
    main()

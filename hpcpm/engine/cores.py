"""How much of a machine to take without being asked."""

from dask.system import CPU_COUNT

# A login node has many cores, and they belong to everyone.
_MOST_CORES = 8


def usual_cores() -> int:
    return min(CPU_COUNT, _MOST_CORES)

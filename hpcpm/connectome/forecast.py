"""What ``hpcpm check`` says of a run of ``cpm``: its memory, and its time from a rehearsal."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace

from hpcpm.calls import Options
from hpcpm.connectome import blocks, costs, results
from hpcpm.connectome.blocks import CpmBlock
from hpcpm.connectome.plan import Arm, Plan, Planner
from hpcpm.engine.run import Rehearsal
from hpcpm.engine.sweep import Work
from hpcpm.errors import InputError
from hpcpm.options import Estimate
from hpcpm.store.filtering import only_subjects

# A larger study is timed on some of its subjects, since even one repeat would take long.
_MOST_SUBJECTS, _FEWEST_SUBJECTS, _MOST_VALUES = 1000, 200, 2**26
# Unless it is this many times larger than that part, a study is timed whole.
_WORTH_CUTTING = 1.5
# A cut study can spare the time for more columns, of which the first few cost the most.
_PATIENCE_WITH_FEWER = 3
_FIRST = CpmBlock(0, repeats=range(1), shuffles=range(1))


def estimate(planner: Planner, grids: Mapping[Arm, list[CpmBlock]]) -> Estimate:
    subjects, edges = _size(planner)
    fits = memory = kept = 0
    for arm, plans in planner.arms.items():
        columns = [0] * len(plans)
        for block in grids[arm]:
            own = len(block.shuffles) * len(plans[block.sample].sample.names)
            fits += own * len(block.repeats) * len(plans[block.sample].fold_labels)
            columns[block.sample] = max(columns[block.sample], own)
        for plan, most in zip(plans, columns, strict=True):
            block_bytes = costs.bytes_for_block(plan, most)
            memory = max(memory, block_bytes + costs.bytes_for_edges(plan, len(plans)))
            kept += costs.bytes_for_result(plan)
    count = sum(map(len, grids.values()))
    work = f"{subjects:,} subjects x {edges:,} edges, {fits:,} fits in {count:,} blocks"
    return Estimate(work, worker_bytes=costs.LIBRARY_BYTES + memory + kept)


def rehearse(planner: Planner, rehearsal: Rehearsal) -> float:
    """Time part of one block of each sweep, and weigh the other blocks against it."""
    timed, seconds = _with_fewer_subjects(planner), 0.0
    patience = 1 if timed is planner else _PATIENCE_WITH_FEWER
    sources = timed.connectomes.readable(lambda: rehearsal.folder)
    shuffles = results.shuffles_to_do(rehearsal.earlier, planner.options.permutations)
    for arm, plans in planner.arms.items():
        plan = timed.plans_reading(arm, sources)[0]
        # A sample's first block also reads and sorts its edges. It stands for the final model too.
        first = rehearsal.seconds(_once_through, plan, timed)
        seconds += first * sum(map(_weight_of_first, plans)) / _weight_of_first(plan)
        for work, grid in _sweeps(planner, arm, shuffles):
            if grid:
                own, block = _block_seconds(rehearsal, work, plan, grid, patience)
                seconds += own * _weight(plans, *grid) / _weight([plan], block)
    return seconds


def _size(planner: Planner) -> tuple[int, int]:
    edges = sum(data.sizes["edge"] for data in planner.connectomes.data.values())
    return len(planner.phenotypes.rows), edges


def _with_fewer_subjects(planner: Planner) -> Planner:
    (subjects, edges), options = _size(planner), vars(planner.options)
    count = min(_MOST_SUBJECTS, max(_FEWEST_SUBJECTS, _MOST_VALUES // edges))
    while _WORTH_CUTTING * count < subjects:
        where = only_subjects(planner.phenotypes.ids, count, None)
        with suppress(InputError):  # so few may lack a class or a fold
            return Planner(Options(**options | {"where": where}))
        count *= 2
    return planner


def _once_through(plan: Plan, planner: Planner) -> None:
    finished = [(_FIRST, blocks.score_block([plan], _FIRST))]
    once = replace(plan, repeats=1)
    results.cross_validation_groups(once, finished, _FIRST.shuffles, planner.phenotypes.ids)


def _weight_of_first(plan: Plan) -> float:
    return _weight([plan], _FIRST) + costs.seconds_to_read(plan)


def _sweeps(
    planner: Planner, arm: Arm, shuffles: range
) -> Iterator[tuple[Work[CpmBlock], list[CpmBlock]]]:
    plans, options = planner.arms[arm], planner.options
    grid = blocks.cut_into_blocks(plans, shuffles, options.block_size)
    yield blocks.score_block, [block for block in grid if block.shuffles[-1]]
    yield blocks.score_block, [block for block in grid if not block.shuffles[-1]]
    if planner.tests_edges(arm):
        yield blocks.edge_test_block, blocks.cut_for_edge_tests(plans, shuffles)
    if 0 not in shuffles:  # an extension
        return
    if options.lesions:
        yield blocks.lesion_block, blocks.cut_into_blocks(plans, range(1))
    if options.baseline:
        yield blocks.baseline_block, blocks.cut_into_blocks(plans, range(1))
    if planner.compares:
        yield blocks.halves_block, blocks.cut_into_halves(plans)


def _block_seconds(
    rehearsal: Rehearsal, work: Work[CpmBlock], plan: Plan, grid: list[CpmBlock], patience: float
) -> tuple[float, CpmBlock]:
    """A block like the grid's, and its time. If it has shuffles, it has only one repeat."""
    block = replace(max(grid, key=lambda own: len(own.shuffles) or len(own.repeats)), sample=0)
    if len(block.shuffles) > 1:
        block = replace(block, repeats=block.repeats[:1])

    def part(count: int) -> None:
        work([plan], replace(block, repeats=block.repeats[:count], shuffles=block.shuffles[:count]))

    amount = max(len(block.repeats), len(block.shuffles))
    return rehearsal.extrapolated(part, amount, patience), block


def _weight(plans: list[Plan], *grid: CpmBlock) -> float:
    """The work of some blocks, as it was reckoned in cutting them. Only its ratios are used."""
    total = 0.0
    for block in grid:
        plan = plans[block.sample]
        columns = max(len(block.shuffles), 1) * len(plan.sample.names)
        total += costs.seconds_to_begin(plan, columns)
        total += max(len(block.repeats), 1) * costs.seconds_for_repeat(plan, columns)
    return total

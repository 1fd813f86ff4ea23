"""Cutting CPM into blocks of a few seconds, and the work of each."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from hpcpm.connectome import comparisons, costs
from hpcpm.connectome.plan import Plan
from hpcpm.connectome.prediction.crossvalidation import PredictionProblem
from hpcpm.connectome.prediction.edge_statistics import edge_statistics
from hpcpm.connectome.prediction.final_model import fit_final_models
from hpcpm.connectome.prediction.fold_results import RepeatResult
from hpcpm.errors import InputError
from hpcpm.store.results import Arrays

MOST_BLOCKS = 1_000_000
# A kill loses a block at most. Under the shorter time, handing it out costs more than its work.
_BLOCK_SECONDS, _SHORTEST_SECONDS = 5.0, 0.1
# Enough for a workstation's cores to share a small job.
_FEWEST_BLOCKS = 16
# Each block of shuffles pays a repeat's own cost again, so its columns should cost this many
# times as much. To be worth cutting once more, they need only the second ratio and some time.
_COLUMNS_TO_OVERHEAD, _SPLIT_TO_OVERHEAD, _SPLIT_SECONDS = 20, 2, 0.2
# A kernel's block begins with work that all of its repeats share.
_REPEATS_TO_BEGINNING = 12
# A block may pass the first size only to hold the columns that make a repeat's own cost worth
# while. With the cache and the libraries, the second keeps a worker under 2 GiB.
_BLOCK_BYTES, _WORKER_BYTES = 224 * 2**20, 1500 * 2**20
_WORTHWHILE_COLUMNS, _WORTHWHILE_COLUMNS_OF_A_KERNEL = 3072, 1024
# Beyond 20,000 subjects, so little memory would make the time grow with their square.
_BYTES_FOR_A_SUBJECT = 75 * 2**10
# For each column and edge: r in float64, and half as much again to spare.
_EDGE_TEST_BYTES = 12


@dataclass(frozen=True)
class CpmBlock:
    sample: int
    repeats: range = range(0)
    shuffles: range = range(0)  # shuffle 0 is the real data

    @property
    def name(self) -> str:
        spans = {"repeats": self.repeats, "shuffles": self.shuffles}
        parts = [f"{what}-{span[0]}-{span[-1]}" for what, span in spans.items() if span]
        return "_".join([f"sample-{self.sample}", *parts])


def even_spans(whole: range, longest: float) -> list[range]:
    """Cut a range into parts as even as may be."""
    count = len(whole)
    parts = math.ceil(count / max(1, int(longest)))
    return [whole[count * part // parts : count * (part + 1) // parts] for part in range(parts)]


def cut_into_blocks(
    plans: Sequence[Plan], shuffles: range, block_size: int | None = None
) -> list[CpmBlock]:
    """The grid depends on the work alone, so any cluster can resume it."""
    blocks: list[CpmBlock] = []
    for place, plan in enumerate(plans):
        shuffled = plan.null_repeats if shuffles[-1] else 0
        for repeats, spans in (
            (range(shuffled), _shuffle_spans(plan, shuffles, block_size)),
            (range(shuffled, plan.repeats if 0 in shuffles else 0), [range(1)]),
        ):
            parts = _repeat_spans(plan, repeats, spans, len(plans))
            if len(blocks) + len(parts) * len(spans) > MOST_BLOCKS:
                raise InputError(
                    f"This takes more than the limit of {MOST_BLOCKS:,} blocks. "
                    "Use fewer `null_repeats` or `permutations`."
                )
            blocks += [CpmBlock(place, some, span) for span in spans for some in parts]
    return blocks


def _repeat_spans(plan: Plan, repeats: range, shuffles: list[range], samples: int) -> list[range]:
    """The repeats that share a block, for each of these spans of shuffles."""
    columns = len(shuffles[-1]) * len(plan.sample.names)
    seconds = costs.seconds_for_repeat(plan, columns)
    whole = seconds * len(repeats) * len(shuffles) * samples
    target = np.clip(whole / _FEWEST_BLOCKS, _SHORTEST_SECONDS, _BLOCK_SECONDS)
    target = max(target, _REPEATS_TO_BEGINNING * costs.seconds_to_begin(plan, columns))
    in_a_pass = costs.groups_in_a_pass(plan, columns) / costs.groups_in_a_repeat(plan)
    return even_spans(repeats, max(target / seconds, in_a_pass))


def _shuffle_spans(plan: Plan, shuffles: range, block_size: int | None) -> list[range]:
    """The shuffles that share a pass over the edges: as many as memory and time allow."""
    outcomes, column_bytes = len(plan.sample.names), costs.bytes_for_column(plan)
    worker_bytes = max(_WORKER_BYTES, _BYTES_FOR_A_SUBJECT * len(plan.sample.subjects))
    spare_bytes, worthwhile = worker_bytes - costs.bytes_for_edges(plan), _WORTHWHILE_COLUMNS
    if not plan.variant.learner.selects:  # the decomposition's work is over by then
        spare_bytes, worthwhile = _WORKER_BYTES, _WORTHWHILE_COLUMNS_OF_A_KERNEL
    block_bytes = max(_BLOCK_BYTES, min(worthwhile * column_bytes, spare_bytes))
    overhead, column_seconds = costs.seconds_for_pass(plan), costs.seconds_for_column(plan)
    block_seconds = max(_BLOCK_SECONDS, _COLUMNS_TO_OVERHEAD * overhead)
    columns = min(block_bytes / column_bytes, block_seconds / column_seconds)
    parts = math.ceil(len(shuffles) / (block_size or max(1, columns // outcomes)))
    seconds = column_seconds * (len(shuffles) - 1) * outcomes
    is_worth_splitting = seconds > max(_SPLIT_TO_OVERHEAD * overhead, _SPLIT_SECONDS)
    if plan.null_repeats < _FEWEST_BLOCKS and is_worth_splitting:
        parts += parts * plan.null_repeats % 2  # an odd block out would leave a worker idle
    return even_spans(shuffles, math.ceil(len(shuffles) / parts))


def cut_for_edge_tests(plans: Sequence[Plan], shuffles: range) -> list[CpmBlock]:
    values = _BLOCK_BYTES / _EDGE_TEST_BYTES
    return [
        CpmBlock(place, shuffles=span)
        for place, plan in enumerate(plans)
        for span in even_spans(shuffles, values / plan.edge_count / len(plan.sample.names))
    ]


def cut_into_halves(plans: Sequence[Plan]) -> list[CpmBlock]:
    """Halves of the sample take the repeats' place."""
    blocks = []
    for place, plan in enumerate(plans):
        seconds = costs.seconds_for_half(plan)
        spans = even_spans(range(2 * comparisons.HALVINGS), _BLOCK_SECONDS / 2 / seconds)
        blocks += [CpmBlock(place, span) for span in spans]
    return blocks


def _problem(
    plan: Plan, outcomes: np.ndarray, allowed: np.ndarray | None = None
) -> PredictionProblem:
    groups = costs.groups_in_a_pass(plan, len(outcomes))
    return replace(plan.problem(outcomes, allowed), groups_in_a_pass=groups)


def _stacked(parts: Sequence[Arrays]) -> Arrays:
    return {name: np.stack([part[name] for part in parts]) for name in parts[0]}


def _scores(plan: Plan, repeat: RepeatResult, real: slice) -> Arrays:
    """Every column's score, and all that is kept for the real data."""
    score, fold_score = repeat.score(plan.sample.binary)
    arrays = {"score": score}
    if real.stop:
        arrays["accuracy"], arrays["fold_accuracy"] = repeat.accuracy(plan.sample.binary, real)
        arrays["fold_score"] = fold_score[:, real]
        arrays["fold_edges"] = np.stack([fold.edges[real] for fold in repeat.folds])
    return arrays


def score_block(plans: Sequence[Plan], block: CpmBlock) -> Arrays:
    """Arrays with the repeat as their first axis, except ``times_selected``, which is summed."""
    plan = plans[block.sample]
    # The next block often has the same shuffles. One memo serves all samples, to bound its size.
    problem = plans[0].memo.recall(
        "problem",
        (block.sample, block.shuffles),
        lambda: _problem(plan, plan.sample.shuffled(block.shuffles)),
    )
    real = slice(len(plan.sample.names) if 0 in block.shuffles else 0)
    folds = plan.folds_in(block.repeats)
    own_nulls = {
        name: _problem(plan, control.null.shuffled(block.shuffles)).repeats(folds)
        for name, control in plan.controls.items()
        if control.null and block.shuffles[-1]
    }
    parts, times_selected = [], np.uint32(0)
    for repeat in problem.repeats(folds, counted=real.stop):
        arrays = _scores(plan, repeat, real)
        if plan.controls:
            scores = []
            for name, control in plan.controls.items():
                predictions = next(own_nulls[name]) if name in own_nulls else repeat
                scores.append(predictions.score_given(control.covariates))
            arrays["control"] = np.stack(scores, -1)
        if real.stop:
            arrays["predicted"], arrays["observed"] = repeat.by_subject(real)
            arrays["strengths"] = repeat.strengths
            arrays["chosen_level"] = repeat.chosen_level[:, real]
        times_selected = times_selected + repeat.times_selected
        parts.append(arrays)
    smallest_type = np.min_scalar_type(len(block.repeats) * len(plan.fold_labels))
    return {**_stacked(parts), "times_selected": np.asarray(times_selected, smallest_type)}


def lesion_block(plans: Sequence[Plan], block: CpmBlock) -> Arrays:
    """The real data, with one column for each lesion and outcome."""
    plan = plans[block.sample]
    assert plan.lesions is not None
    allowed = np.repeat(plan.lesions, len(plan.sample.names), 0)
    problem = _problem(plan, np.tile(plan.sample.outcomes, (len(plan.lesions), 1)), allowed)
    repeats = problem.repeats(plan.folds_in(block.repeats))
    return _stacked([_scores(plan, repeat, slice(len(allowed))) for repeat in repeats])


def baseline_block(plans: Sequence[Plan], block: CpmBlock) -> Arrays:
    plan, parts = plans[block.sample], []
    real = slice(len(plan.sample.names))
    for repeat in comparisons.baseline_repeats(plan, plan.folds_in(block.repeats)):
        predicted, observed = repeat.by_subject(real)
        parts.append(_scores(plan, repeat, real) | {"predicted": predicted, "observed": observed})
    return _stacked(parts)


def halves_block(plans: Sequence[Plan], block: CpmBlock) -> Arrays:
    """The real data's scores in each half: the model's, and any baseline's."""
    plan, parts = plans[block.sample], []
    for half in block.repeats:
        folds = comparisons.folds_in_half(plan, half)
        runs = {"score": _problem(plan, plan.sample.outcomes).repeats(folds)}
        if plan.sample.baseline:
            runs["baseline"] = comparisons.baseline_repeats(plan, folds)
        parts.append(
            {
                name: np.mean([repeat.score(plan.sample.binary)[0] for repeat in repeats], axis=0)
                for name, repeats in runs.items()
            }
        )
    return _stacked(parts)


def _release_scratch(plan: Plan) -> None:
    """The shuffles may have left it as large as a worker's memory allows."""
    for edges in plan.connectomes:
        edges.scratch.release()


def edge_test_block(plans: Sequence[Plan], block: CpmBlock) -> Arrays:
    plan = plans[block.sample]
    _release_scratch(plan)
    real = len(plan.sample.names) if 0 in block.shuffles else 0
    return edge_statistics(plan.problem(plan.sample.shuffled(block.shuffles)), real)


def final_model_block(inputs: tuple[list[Plan], list[np.ndarray]], block: CpmBlock) -> Arrays:
    plan, times_selected = inputs[0][block.sample], inputs[1][block.sample]
    _release_scratch(plan)
    return fit_final_models(plan.problem(plan.sample.outcomes), times_selected, plan.fits)

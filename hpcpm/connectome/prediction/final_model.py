"""Models fitted to the whole sample, as weights on edges, so that a result can predict alone."""

import numpy as np

from hpcpm.connectome.prediction.crossvalidation import PredictionProblem, side_by_side
from hpcpm.connectome.prediction.kernels import KernelProblem
from hpcpm.connectome.prediction.learners.base import LinearModel
from hpcpm.connectome.prediction.networks import CONSENSUS_PERCENTS, consensus
from hpcpm.connectome.screening.selection_codes import NEGATIVE, as_bits, selected_at
from hpcpm.connectome.screening.strengths import Strengths
from hpcpm.stats.folds import whole_sample

#: The edges selected in the whole sample, and then each consensus set.
EDGE_SETS = ("selected", *map(str, CONSENSUS_PERCENTS))


def fit_final_models(
    problem: PredictionProblem, times_selected: np.ndarray, fits: int
) -> dict[str, np.ndarray]:
    """Fit each edge set, given how often each edge was selected, (outcome, level, sign, edge).

    With no ``fits`` there are no consensus sets.

    Returns
    -------
    ``intercept`` (edge set, outcome, level, network), and one entry for each edge of each model:
    its ``place`` (edge set, outcome, level, edge), ``weight`` (network), ``mean``, and for the
    first edge set ``haufe``: the edge's covariance with the whole model's fitted values.
    """
    if isinstance(problem, KernelProblem):
        models = problem.final_models()
    else:
        models = _of_selected_edges(problem, times_selected, fits)
    everyone = np.ones(problem.outcomes.shape[1], bool)
    fitted = problem.confounds.remove(models.pop("fitted"), everyone)
    fitted = (fitted - fitted.mean(axis=-1, keepdims=True)) / (len(everyone) - 1)
    edge_set, outcome, level, edge = models["place"].T
    used = np.unique(edge[edge_set == 0])
    covariances = np.zeros((*fitted.shape[:2], problem.edge_count))
    for _, positions, values in problem.pieces(everyone):
        wanted = np.isin(positions, used)
        covariances[..., positions[wanted]] = np.tensordot(fitted, values[wanted], (-1, -1))
    return models | {"haufe": np.where(edge_set == 0, covariances[outcome, level, edge], np.nan)}


def _of_selected_edges(
    problem: PredictionProblem, times_selected: np.ndarray, fits: int
) -> dict[str, np.ndarray]:
    (outcomes, subjects), levels = problem.outcomes.shape, problem.variant.levels
    split = whole_sample(subjects)
    sets = [problem.codes_in_whole_sample()]
    for percent in CONSENSUS_PERCENTS if fits else ():
        passed = consensus(times_selected, fits, percent).sum(axis=1, dtype=np.uint8)
        positive, negative = np.moveaxis(passed, 1, 0)
        sets.append(positive + negative + np.uint8(NEGATIVE) * (negative > 0))
    codes = np.concatenate(sets)
    signs = selected_at(codes, levels)

    strengths = [Strengths(1, len(codes), levels, subjects, e.scratch) for e in problem.connectomes]
    means = np.zeros(problem.edge_count)
    for part, positions, values in problem.pieces(split.training):
        # An edge with gaps is all zeros in its own slab, so only its filled twin adds anything.
        strengths[part].add(values, as_bits(signs[None, ..., positions]))
        means[positions] = values.mean(axis=1, dtype=float)

    raw = np.tile(problem.outcomes, (len(sets), 1))
    targets = problem.targets(raw, split.training)
    column, level, edge = np.nonzero(signs.any(axis=2))
    part_of = np.repeat(np.arange(len(strengths)), [len(e.usable) for e in problem.connectomes])
    final, fitted = [], np.empty((len(codes), levels, subjects))
    sums, held = side_by_side(strengths, 0), problem.held_edges(codes[None])
    for where, models, predictors in problem.fit(sums, codes, held, targets, split.training):
        fitted[where] = models.predict(predictors)[..., -1, :subjects]
        for place in np.ndindex(models.intercepts.shape[:-1]):
            model = LinearModel(models.intercepts[place], models.weights[place])
            positive, negative = signs[where][place]
            adds_to = (2 * part_of + negative)[positive | negative]
            final.append(problem.learner.final_model(model, adds_to))
    intercepts = np.reshape([model.intercepts for model in final], (len(codes), levels, -1))
    weights = np.concatenate([model.weights.T for model in final])
    if problem.confounds:  # the fit was to residuals; put predictions on the outcome's scale
        intercepts += (raw - targets).mean(axis=1)[:, None, None]
        np.subtract.at(intercepts, (column, level), weights * means[edge, None])
    return {
        "intercept": intercepts.reshape(len(sets), outcomes, levels, -1),
        "place": np.column_stack([*np.divmod(column, outcomes), level, edge]),
        "weight": weights,
        "mean": means[edge],
        "fitted": fitted[:outcomes],
    }


def calibration(
    departures: np.ndarray, observed: np.ndarray, is_logistic: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The share of its slope that a model should keep, and the departure that means no change.

    Edges are chosen in the subjects that a model is fitted to, so it is too steep for others.

    Parameters
    ----------
    departures : (repeat, ..., subject)
        Held-out predictions, less what a model with no edge would have predicted.
    observed : (repeat, ..., subject)
        Likewise, or the classes if the predictions are log odds.
    """

    def mean(values: np.ndarray) -> np.ndarray:
        return values.mean(axis=(0, -1), keepdims=True)

    if is_logistic:
        # A linear discriminant. Unlike logistic regression, it is finite if the classes separate.
        cases, controls = (mean(departures * own) / mean(own) for own in (observed, 1 - observed))
        variance = mean((departures - np.where(observed, cases, controls)) ** 2)
        gain, shift = cases - controls, (cases + controls) / 2
    else:
        variance, gain = mean(departures**2), mean(departures * observed)
        shift = np.zeros_like(gain)
    slope = np.divide(gain, variance, out=np.sign(gain), where=variance > 0).clip(0, 1)
    return slope[0, ..., 0], shift[0, ..., 0]

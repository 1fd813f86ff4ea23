"""``validate``'s scores, with their shuffles and their bootstrap, which fan out."""

import numpy as np
import xarray as xr

from hpcpm.connectome import costs, performance, results
from hpcpm.connectome.blocks import CpmBlock, even_spans
from hpcpm.connectome.models.new_sample import NewSample, Predicted
from hpcpm.connectome.plan import Arm
from hpcpm.connectome.prediction import scoring
from hpcpm.connectome.results import MODEL
from hpcpm.console import logger
from hpcpm.engine.analysis import Rehearsal, Run
from hpcpm.options import Estimate
from hpcpm.phenotypes.samples import Sample
from hpcpm.stats.streams import generator
from hpcpm.store.results import Arrays

_VALUES_IN_A_BLOCK = 4_000_000
# They give a standard error to within 4%.
_RESAMPLES = 400
# A worker reads no edge, so beside the libraries it holds only one block's values.
_WORKER_BYTES = 1.3 * costs.LIBRARY_BYTES

#: Each sample, with its predictions (outcome, level, network, subject).
Inputs = list[tuple[Sample, np.ndarray]]


def estimate(new: NewSample) -> Estimate:
    return Estimate(f"{len(new.ids):,} subjects", worker_bytes=_WORKER_BYTES)


def rehearse(new: NewSample, rehearsal: Rehearsal) -> float:
    """The first sample of the first arm stands for the others."""
    if not new.samples:
        return 0.0
    sample, models = new.samples[0], next(iter(new.arms.values()))
    inputs = [(sample, _adjusted(new, models.fitted, sample))]
    shuffles = results.shuffles_to_do(rehearsal.earlier, new.options.permutations)
    seconds = rehearsal.extrapolated(
        lambda count: _score_block(inputs, CpmBlock(0, shuffles=range(count))), len(shuffles)
    )
    seconds += rehearsal.extrapolated(
        lambda count: _bootstrap_block((inputs, 0), CpmBlock(0, range(count))), _RESAMPLES
    )
    return seconds * len(new.arms) * len(new.names) / len(sample.names)


def compute(new: NewSample, run: Run) -> xr.DataTree:
    notes = [*new.phenotypes.notes(), *new.notes]
    for note in notes:
        logger.info(note)
    about = {
        **new.phenotypes.about(),
        "chosen_by": new.about["chosen_by"],
        "notes": notes,
        "discovery": new.discovery_options,
        "origin": new.origin,
        "alternatives": new.alternatives,
    }
    arms = []
    for arm, own in new.arms.items():
        scores = _scores(new, run, arm)
        predictions = xr.Dataset(
            {
                "predicted": ((*MODEL, "subject"), new.as_stored(own)),
                "strength": ((*MODEL, "subject"), own.strength),
                "observed": (("outcome", "subject"), list(new.observed.values())),
            },
            {"outcome": scores["outcome"], "subject": new.ids},
        )
        groups = {"scores": scores, "predictions": predictions}
        arms.append(results.labelled(groups, arm, own.labels, about))
    return results.result_tree(arms, new.phenotypes)


def _shuffled_scores(new: NewSample, run: Run, arm: Arm, inputs: Inputs) -> np.ndarray:
    """(real data and shuffles, outcome, level, network), with those of an earlier result."""
    number, shape = list(new.arms).index(arm), new.arms[arm].edges.shape
    shuffles = results.shuffles_to_do(run.earlier, new.options.permutations)
    blocks = [
        CpmBlock(place, shuffles=span)
        for place, (_, predicted) in enumerate(inputs)
        for span in even_spans(shuffles, _VALUES_IN_A_BLOCK / predicted[:, 0, 0].size)
    ]
    by_shuffle = np.full((shuffles.stop, *shape), np.nan)
    if run.earlier is not None:
        earlier = list(results.arms_of(run.earlier).values())[number]
        before = earlier["scores"].sel(outcome=new.names)
        by_shuffle[0], by_shuffle[1 : shuffles.start] = before["score"], before["null"]
    name = results.sweep_name("validate", number)
    for block, arrays in run.sweep(name, _score_block, inputs, blocks):
        own = _places(new, new.samples[block.sample])
        by_shuffle[np.ix_(block.shuffles, own)] = arrays["score"]
    return by_shuffle


def _resampled_scores(new: NewSample, run: Run, arm: Arm, inputs: Inputs) -> np.ndarray:
    """(resample, outcome, level, network)."""
    number, shape = list(new.arms).index(arm), new.arms[arm].edges.shape
    blocks = [
        CpmBlock(place, repeats=span)
        for place, (_, predicted) in enumerate(inputs)
        for span in even_spans(range(_RESAMPLES), _VALUES_IN_A_BLOCK / predicted.size)
    ]
    resampled = np.full((_RESAMPLES, *shape), np.nan)
    seeded, name = (inputs, new.options.seed), results.sweep_name("bootstrap", number)
    for block, arrays in run.sweep(name, _bootstrap_block, seeded, blocks):
        own = _places(new, new.samples[block.sample])
        resampled[np.ix_(block.repeats, own)] = arrays["score"]
    return resampled


def _scores(new: NewSample, run: Run, arm: Arm) -> xr.Dataset:
    """An outcome that nobody has is in no sample, and keeps NaN."""
    models = new.arms[arm]
    inputs = [(sample, _adjusted(new, models.fitted, sample)) for sample in new.samples]
    by_shuffle = _shuffled_scores(new, run, arm, inputs)
    resampled = _resampled_scores(new, run, arm, inputs)
    names = ("accuracy", "lower", "upper", *performance.ERRORS)
    real = {name: np.full(models.edges.shape, np.nan) for name in names}
    subjects = np.zeros(len(new.names), int)
    shuffled_with = np.full(len(new.names), "", object)
    for sample, predicted in inputs:
        own = _places(new, sample)
        real["lower"][own], real["upper"][own] = performance.bootstrap_interval(
            sample, by_shuffle[0, own], resampled[:, own]
        )
        for name, values in _errors(new, models, sample, predicted).items():
            real[name][own] = np.where(models.has_scale | (name == "r"), values, np.nan)
        subjects[own], shuffled_with[own] = len(sample.subjects), sample.names[0]
    return xr.Dataset(
        {
            "score": (MODEL, by_shuffle[0]),
            **results.by_model(real),
            "edges": (MODEL, models.edges),
            "null": (("shuffle", *MODEL), by_shuffle[1:]),
            "subjects": ("outcome", subjects),
            "shuffled_with": ("outcome", shuffled_with),
        },
        {"outcome": np.array(new.names, object)},
    )


def _places(new: NewSample, sample: Sample) -> list[int]:
    return [new.names.index(name) for name in sample.names]


def _adjusted(new: NewSample, predicted: np.ndarray, sample: Sample) -> np.ndarray:
    predicted = predicted[_places(new, sample)][..., sample.subjects]
    if not sample.confounds:
        return predicted
    varies = np.ptp(predicted, axis=-1, keepdims=True) > 0
    residuals = sample.remove_confounds(predicted)
    # Log odds keep their level, since cases are called by it.
    level = predicted.mean(axis=-1, keepdims=True) if sample.binary else 0
    return np.where(varies, residuals, 0) + level


def _errors(new: NewSample, models: Predicted, sample: Sample, predicted: np.ndarray) -> Arrays:
    """Like rho, r is that of the line as it was fitted. The rest are the calibrated line's."""
    observed = sample.targets(sample.outcomes)[:, None, None]
    calibrated = _adjusted(new, models.calibrated, sample)
    if sample.binary:
        base_rates = new.base_rates.sel(outcome=sample.names).values[:, None, None, None]
        called = scoring.call_cases(calibrated, base_rates)
        return {"accuracy": scoring.balanced_accuracy(called, observed)}
    baseline = models.centres[_places(new, sample), ..., None] * (not sample.confounds)
    _, mae, rmse = scoring.errors(calibrated, observed)
    return {
        "accuracy": scoring.r2(calibrated, observed),
        "r": scoring.errors(predicted, observed)[0],
        "mae": mae,
        "rmse": rmse,
        "q2": scoring.q2(calibrated, observed, baseline),
    }


def _score_block(inputs: Inputs, block: CpmBlock) -> Arrays:
    sample, predicted = inputs[block.sample]
    observed = sample.targets(sample.shuffled(block.shuffles))
    observed = observed.reshape(len(block.shuffles), len(sample.names), 1, 1, -1)
    return {"score": (scoring.auc if sample.binary else scoring.rho)(predicted, observed)}


def _bootstrap_block(inputs: tuple[Inputs, int], block: CpmBlock) -> Arrays:
    """The scores of whole families, drawn with replacement."""
    (sample, predicted), seed = inputs[0][block.sample], inputs[1]
    observed = sample.targets(sample.outcomes)
    families, family_of = np.unique(sample.families, return_inverse=True)
    measure, scores = scoring.auc if sample.binary else scoring.rho, []
    for number in block.repeats:
        drawn = generator(seed, "bootstrap", number).integers(len(families), size=len(families))
        times = np.bincount(drawn, minlength=len(families))[family_of]
        subjects = np.repeat(np.arange(len(times)), times)
        scores.append(measure(predicted[..., subjects], observed[:, None, None, subjects]))
    return {"score": np.array(scores)}

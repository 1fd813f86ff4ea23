"""The default denoiser against one joint regression, on real series with planted artefacts.

python -m benchmarks.denoising_abide FOLDER [--write]

FOLDER has ABIDE's parcel series as ``<id>.mat``, of which those with 190 volumes or more are used.
They were band-passed already, so they are the truth within the band, and all else is planted.

The default must beat the joint regression where both leave enough degrees of freedom, which is
with up to two spikes. Its mean absolute error in Fisher z must be lower, with a 95% interval over
subjects that excludes 0, and in none of those twelve conditions may it be over 5% higher.
"""

import itertools
from pathlib import Path

import click
import numpy as np
import scipy.io
import scipy.signal
import scipy.stats

from benchmarks.pages import show_table, write_option
from hpcpm.readers.fmri.denoising import Nuisance, denoised

SECONDS, BAND, LEAST_VOLUMES = 1.5, (0.008, 0.09), 190
ARTEFACTS = ("none", "instant", "lagging", "with breathing")
DECIDING_SPIKES, MORE_SPIKES = (0, 1, 2), (6,)


def joint_regression(series: np.ndarray, nuisance: Nuisance) -> np.ndarray:
    """On the confounds, a trend, the spikes and a cosine for each frequency outside the band."""
    time = np.arange(len(series))
    cosines = np.cos(np.pi * np.outer(time + 0.5, np.flatnonzero(~nuisance.in_band)) / len(time))
    design = _scores(np.column_stack([nuisance.confounds, time]))
    design = np.column_stack([design, cosines])[~nuisance.scrubbed]
    kept = series[~nuisance.scrubbed]
    return kept - design @ np.linalg.lstsq(design, kept)[0]


def _scores(columns: np.ndarray) -> np.ndarray:
    return (columns - columns.mean(axis=0)) / columns.std(axis=0)


def read_series(folder: Path) -> list[np.ndarray]:
    each = (scipy.io.loadmat(file)["ROISignals"] for file in sorted(folder.glob("*.mat")))
    return [_scores(one[:, one.std(axis=0) > 0]) for one in each if len(one) >= LEAST_VOLUMES]


def planted(
    real: np.ndarray, other: np.ndarray, artefact: str, spikes: int, seed: int
) -> tuple[np.ndarray, np.ndarray, Nuisance]:
    """The truth, the measured series and the nuisance. ``other`` is somebody else's series."""
    random = np.random.default_rng(seed)
    volumes = min(len(real), len(other))
    real, other, parcels = real[:volumes], other[:volumes], real.shape[1]
    time = np.arange(volumes)

    def slow(memory: float, count: int) -> np.ndarray:
        steps = random.normal(size=(volumes + 100, count))
        return _scores(scipy.signal.lfilter([1], [1, -memory], steps, axis=0)[100:])

    starts = random.choice(np.arange(2, volumes - 3), spikes, replace=False)
    scrubbed = np.isin(time, np.add.outer(starts, [-1, 0, 1, 2]))
    position = slow(0.95, 6) + np.greater_equal.outer(time, starts) @ random.normal(
        size=(spikes, 6)
    )
    components = _scores(np.linalg.svd(other, full_matrices=False)[0][:, :5])
    compcor = _scores(components + 0.7 * random.normal(size=components.shape))

    def confounds(position: np.ndarray, compcor: np.ndarray) -> np.ndarray:
        change = np.diff(position, axis=0, prepend=position[:1])
        return np.hstack([position, change, position**2, change**2, compcor])

    def spread(sources: np.ndarray) -> np.ndarray:
        """Partly shared by all parcels and partly each one's own, with the signals' SD."""
        count = sources.shape[1]
        mixed = sources @ (random.normal(size=(count, 1)) + random.normal(size=(count, parcels)))
        return mixed / mixed.std(axis=0).mean()

    terms = confounds(position, compcor)
    noise = spread(_scores(terms)) * (artefact != "none")
    if artefact == "lagging":  # as blood flow follows a movement or a breath
        noise = scipy.signal.lfilter([0.2, 0.4, 0.3, 0.1], [1], noise, axis=0)
    if artefact == "with breathing":  # which also shows in the confounds
        rhythm = np.sin(2 * np.pi * SECONDS * np.cumsum(0.27 + 0.02 * slow(0.9, 1)))[:, np.newaxis]
        noise += spread(rhythm)
        shown = rhythm * random.normal(size=11)
        terms = confounds(position + 0.3 * shown[:, :6], compcor + 0.5 * shown[:, 6:])
    nuisance = Nuisance(terms, scrubbed, SECONDS, BAND)
    # What the band-pass took: drift, thermal noise, and fast noise with a real spatial pattern.
    mirrored = other[:, np.arange(parcels) % other.shape[1]] * (-1.0) ** time[:, np.newaxis]
    outside = slow(0.99, parcels) + 0.6 * random.normal(size=real.shape) + 0.4 * mirrored
    truth = nuisance.filtered(real)
    noise += outside - nuisance.filtered(outside)
    noise[scrubbed] += random.normal(4, 3, (scrubbed.sum(), parcels))
    return truth, truth + noise, nuisance


def errors(subjects: list[np.ndarray], artefact: str, spikes: int) -> np.ndarray:
    """(subject, method, [mean absolute error, mean error])."""
    found = np.empty((len(subjects), 2, 2))
    for seed, real in enumerate(subjects):
        truth, measured, nuisance = planted(real, subjects[seed - 1], artefact, spikes, seed)
        true_edges = _edges(truth)
        for place, method in enumerate((denoised, joint_regression)):
            error = _edges(method(measured, nuisance)) - true_edges
            found[seed, place] = abs(error).mean(), error.mean()
    return found


def _edges(series: np.ndarray) -> np.ndarray:
    r = np.corrcoef(series.T)[np.triu_indices(series.shape[1], 1)]
    return np.arctanh(r.clip(-0.999, 0.999))


def _row(artefact: str, spikes: object, found: np.ndarray) -> dict[str, object]:
    row = {"Artefact": artefact, "Spikes": spikes}
    for name, (error, bias) in zip(
        ("hpcpm", "Joint regression"), found.T.swapaxes(0, 1), strict=True
    ):
        row[f"{name}: edges"] = f"{error.mean():.3f} ({bias.mean():+z.2f})"
        row[f"{name}: mean edge"] = f"{abs(bias).mean():.3f}"
    return row


@click.command()
@click.argument("folder", type=Path)
@write_option
def main(folder: Path) -> None:
    subjects = read_series(folder)
    conditions = itertools.product(ARTEFACTS, DECIDING_SPIKES + MORE_SPIKES)
    found = {condition: errors(subjects, *condition) for condition in conditions}
    deciding = np.array([each for (_, spikes), each in found.items() if spikes in DECIDING_SPIKES])
    rows = [_row(*condition, each) for condition, each in found.items()]
    rows.append(_row("all", "0 to 2", np.concatenate(deciding)))
    show_table("denoising-abide", rows, keys=2)

    ours, joint = np.moveaxis(deciding[..., 0], -1, 0)
    test = scipy.stats.ttest_rel(ours.mean(axis=0), joint.mean(axis=0))
    lower, upper = test.confidence_interval()
    worst = (ours.mean(axis=1) / joint.mean(axis=1)).max()
    verdict = {
        "Subjects": len(subjects),
        "hpcpm's error less the joint regression's, 95% interval": f"{lower:.3f} to {upper:.3f}",
        "Largest ratio of the two": f"{worst:.2f}",
        "Better": "hpcpm" if upper < 0 and worst <= 1.05 else "Joint regression",
    }
    show_table("denoising-abide-verdict", [verdict])


if __name__ == "__main__":
    main()

"""How far each way of denoising leaves r from the truth, on simulated parcel signals.

python -m benchmarks.denoising [SCANS] [--write]
"""

import itertools
import warnings

import click
import numpy as np
import scipy.fft
import scipy.signal
from nilearn.signal import clean
from scipy.interpolate import CubicSpline

from benchmarks.pages import show_table, write_option
from hpcpm.readers.fmri.denoising import Nuisance, denoised, regressed_then_filtered

VOLUMES, PARCELS, SECONDS, BAND = 240, 40, 2.0, (0.008, 0.09)
HERTZ = np.arange(VOLUMES) / (2 * VOLUMES * SECONDS)
FILTER = {"high_pass": BAND[0], "low_pass": BAND[1], "t_r": SECONDS, "standardize": None}
#: The noise outside the band: its frequencies, its amplitude, and whether the confounds show it.
NOISES = {
    "none": ((0.17, 0.23), 0, False),
    "breathing": ((0.17, 0.23), 3, False),
    "broad": ((0.11, 0.25), 3, False),
    "breathing, also in the confounds": ((0.17, 0.23), 3, True),
}


def simulate(noise: str, spikes: int, seed: int) -> tuple[np.ndarray, np.ndarray, Nuisance]:
    """The true signals in the band, the measured ones, and what is known of the difference."""
    random = np.random.default_rng(seed)
    (lowest, highest), amplitude, is_in_confounds = NOISES[noise]

    def slow(memory: float, count: int) -> np.ndarray:
        steps = random.normal(size=(VOLUMES + 100, count))
        series = scipy.signal.lfilter([1], [1, -memory], steps, axis=0)[100:]
        return series / series.std(axis=0)

    def confounds(position: np.ndarray, compcor: np.ndarray) -> np.ndarray:
        change = np.diff(position, axis=0, prepend=position[:1])
        return np.hstack([position, change, position**2, change**2, compcor])

    signal = slow(0.6, PARCELS)
    signal[:, 1::2] += signal[:, ::2]
    signal += 0.3 * random.normal(size=signal.shape)
    position, compcor = slow(0.95, 6), slow(0.6, 5)
    terms = confounds(position, compcor)
    rhythm = scipy.fft.idct(random.normal(size=VOLUMES) * (lowest < HERTZ) * (highest > HERTZ))
    rhythm /= rhythm.std() * np.sqrt(2)
    starts = random.choice(np.arange(2, VOLUMES - 3), spikes, replace=False)
    scrubbed = np.isin(np.arange(VOLUMES), np.add.outer(starts, [-1, 0, 1, 2]))
    shared = terms[:, [0, 17, 28]] @ [4, 3, 4] + np.arange(VOLUMES) / 10
    shared += amplitude * rhythm + 30 * scrubbed
    if is_in_confounds:
        shown = np.outer(rhythm, random.normal(size=11))
        terms = confounds(position + 0.3 * shown[:, :6], compcor + shown[:, 6:])
    nuisance = Nuisance(terms, scrubbed, SECONDS, BAND)
    measured = signal + np.outer(shared, random.uniform(0.5, 1.5, PARCELS))
    return nuisance.filtered(signal), measured, nuisance


def spike_regressors(series: np.ndarray, nuisance: Nuisance) -> np.ndarray:
    """nilearn in one call, which filters the confounds and the spikes as it does the signals."""
    return clean(series, confounds=np.column_stack([nuisance.confounds, nuisance.spikes]), **FILTER)


def sample_mask(series: np.ndarray, nuisance: Nuisance) -> np.ndarray:
    """nilearn's route. Its own interpolation, in 0.14.1, skips some volumes, so this does it."""
    kept = np.flatnonzero(~nuisance.scrubbed)
    series, confounds = (
        CubicSpline(kept, columns[kept])(np.arange(VOLUMES))
        for columns in (series, nuisance.confounds)
    )
    return clean(series, confounds=confounds, sample_mask=kept, **FILTER)


def errors(method, noise: str, spikes: int, scans: int) -> np.ndarray:
    """(scan, edge): r less the true r."""
    found = []
    for seed in range(scans):
        truth, measured, nuisance = simulate(noise, spikes, seed)
        difference = np.corrcoef(method(measured, nuisance).T) - np.corrcoef(truth.T)
        found.append(difference[np.triu_indices(PARCELS, 1)])
    return np.array(found)


METHODS = {
    "hpcpm": denoised,
    "Regress, then filter": regressed_then_filtered,
    "Spikes as confounds": spike_regressors,
    "`sample_mask`": sample_mask,
}


@click.command()
@click.argument("scans", default=20)
@write_option
def main(scans: int) -> None:
    warnings.simplefilter("ignore", FutureWarning)
    rows = []
    for noise, spikes in itertools.product(NOISES, (0, 6, 20)):
        rows.append(row := {"Noise outside the band": noise, "Spikes": spikes})
        for name, method in METHODS.items():
            error = errors(method, noise, spikes, scans)
            row[name] = f"{np.abs(error).mean():.2f} ({error.mean():+z.2f})"
    show_table("denoising", rows, keys=2)


if __name__ == "__main__":
    main()

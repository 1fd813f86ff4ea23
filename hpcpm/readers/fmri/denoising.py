"""Removing confounds, scrubbed volumes and the frequencies outside a band, all at once.

One after another, each step undoes the last: least squares carries noise from outside the band
into it, and a filter spreads whatever stands in a scrubbed volume.
"""

from dataclasses import dataclass

import numpy as np
import scipy.fft
import scipy.linalg

# How far the autocovariance is estimated, which resolves the spectrum to about 0.01 Hz.
_MEMORY_SECONDS = 96
# The weights and the autocovariance depend on each other, so they are fitted in turn.
_ROUNDS = 3


@dataclass(frozen=True)
class Nuisance:
    """What is to be removed from one scan."""

    confounds: np.ndarray  # (volume, confound)
    scrubbed: np.ndarray  # (volume,) bool
    repetition_time: float
    band: tuple[float, float]

    @property
    def in_band(self) -> np.ndarray:
        """Which terms of the discrete cosine transform pass."""
        volumes = len(self.scrubbed)
        hertz = np.arange(volumes) / (2 * volumes * self.repetition_time)
        return (self.band[0] <= hertz) & (hertz <= self.band[1])

    @property
    def degrees_of_freedom(self) -> float:
        """The band's degrees of freedom, less those of scrubbing, the confounds and the trend."""
        return self.in_band.sum() * (1 - self.scrubbed.mean()) - self.confounds.shape[1] - 1

    @property
    def spikes(self) -> np.ndarray:
        """(volume, scrubbed volume)"""
        return np.equal.outer(np.arange(len(self.scrubbed)), np.flatnonzero(self.scrubbed))

    def filtered(self, series: np.ndarray) -> np.ndarray:
        cosines = scipy.fft.dct(series, axis=0)
        return scipy.fft.idct(cosines * self.in_band[:, np.newaxis], axis=0)


def denoised(series: np.ndarray, nuisance: Nuisance) -> np.ndarray:
    """The (volume, node) series in the band, free of the confounds and a linear trend.

    Weights that are fitted within the band (Hallquist et al., 2013) hold whatever goes on outside
    it, but take some signal with them. Weights from all frequencies take less, but are wrong if
    the confounds act otherwise there. So those are used only if they leave the band clean.
    """
    kept = ~nuisance.scrubbed
    series = _standardised(series, kept)
    terms = _standardised(np.column_stack([nuisance.confounds, np.arange(len(series))]), kept)
    residuals = series - terms @ _weights(terms, series)
    for _ in range(_ROUNDS):
        noise = _Autocovariance(residuals, nuisance)
        filled, filled_terms = noise.filled(series), noise.filled(terms)
        band_terms = nuisance.filtered(filled_terms)
        weights = _weights(band_terms[kept], nuisance.filtered(filled)[kept])
        residuals = filled - filled_terms @ weights
    within_band = nuisance.filtered(residuals)

    for _ in range(_ROUNDS - 1):
        residuals = _Autocovariance(residuals, nuisance).residuals(series, terms)
    across_bands = nuisance.filtered(residuals)

    explained = band_terms @ _weights(band_terms, across_bands)
    share = np.mean(explained.var(axis=0) / across_bands.var(axis=0))
    by_chance = terms.shape[1] / nuisance.in_band.sum()
    return across_bands if share <= by_chance else within_band


def regressed_then_filtered(series: np.ndarray, nuisance: Nuisance) -> np.ndarray:
    """The order of Chen et al. (2023), through nilearn, for those who must match it."""
    from nilearn.signal import clean

    design = np.column_stack([nuisance.confounds, nuisance.spikes])
    residuals = clean(series, confounds=design, detrend=True, standardize=None, filter=False)
    high_pass, low_pass = (edge if 0 < edge < np.inf else None for edge in nuisance.band)
    band = {"high_pass": high_pass, "low_pass": low_pass, "t_r": nuisance.repetition_time}
    return clean(residuals, detrend=False, standardize=None, **band)


class _Autocovariance:
    """The autocovariance of some residuals, pooled over the nodes."""

    def __init__(self, residuals: np.ndarray, nuisance: Nuisance) -> None:
        volumes = len(residuals)
        lags = min(volumes, round(_MEMORY_SECONDS / nuisance.repetition_time))
        power = np.abs(scipy.fft.rfft(residuals / residuals.std(axis=0), 2 * volumes, axis=0)) ** 2
        # Bartlett's taper keeps the matrix positive definite.
        covariance = scipy.fft.irfft(power.mean(axis=1))[:lags] * (1 - np.arange(lags) / lags)
        diagonals = np.repeat(covariance[:, np.newaxis], volumes, axis=1)
        self._cholesky = scipy.linalg.cholesky_banded(diagonals, lower=True)
        self._spikes = nuisance.spikes

    def residuals(self, series: np.ndarray, terms: np.ndarray) -> np.ndarray:
        """Generalised least squares on the terms and a spike for each scrubbed volume."""
        design = np.column_stack([terms, self._spikes]).astype(float)
        if not design.size:
            return series
        return series - design @ _weights(self._whitened(design), self._whitened(series))

    def filled(self, series: np.ndarray) -> np.ndarray:
        """Scrubbed volumes take their expected values, so a rhythm runs on through the gaps."""
        return self.residuals(series, series[:, :0])

    def _whitened(self, series: np.ndarray) -> np.ndarray:
        return scipy.linalg.lapack.dtbtrs(self._cholesky, series, uplo="L")[0]


def _standardised(series: np.ndarray, kept: np.ndarray) -> np.ndarray:
    """With zeros in the scrubbed volumes."""
    spread = series[kept].std(axis=0)
    scores = (series - series[kept].mean(axis=0)) / np.where(spread > 0, spread, 1)
    return scores * kept[:, np.newaxis]


def _weights(design: np.ndarray, series: np.ndarray) -> np.ndarray:
    return np.linalg.lstsq(design, series, rcond=1e-10)[0]

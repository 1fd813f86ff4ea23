"""Denoising as docs/importing-scans.md words it, with dense matrices and no transforms."""

import numpy as np
import scipy.linalg


def denoise(series, confounds, scrubbed, seconds=2.0, band=(0.008, 0.09)):
    """The series by the weights from within the band, and by those from all frequencies."""
    volumes, kept = len(series), ~scrubbed
    time, spikes = np.arange(volumes), np.eye(volumes)[:, scrubbed]
    orders = [k for k in range(volumes) if band[0] <= k / (2 * volumes * seconds) <= band[1]]
    cosines = np.cos(np.pi * np.outer(time + 0.5, orders) / volumes)
    passing = cosines @ np.linalg.pinv(cosines)
    series, terms = (
        (columns - columns[kept].mean(axis=0)) * kept[:, None]
        for columns in (series, np.column_stack([confounds, time]))
    )

    def residual_maker(design, residuals):
        lags = round(96 / seconds)
        covariance = np.zeros(volumes)
        for node in (residuals / residuals.std(axis=0)).T:
            for lag in range(lags):
                covariance[lag] += node[lag:] @ node[: volumes - lag] * (1 - lag / lags)
        weighted = design.T @ np.linalg.inv(scipy.linalg.toeplitz(covariance))
        return np.eye(volumes) - design @ np.linalg.solve(weighted @ design, weighted)

    residuals = series - terms @ np.linalg.pinv(terms) @ series
    for _ in range(3):
        filling = residual_maker(spikes, residuals)
        seen = (passing @ filling)[kept]
        residuals = filling @ (series - terms @ np.linalg.pinv(seen @ terms) @ seen @ series)
    within_band = passing @ residuals
    for _ in range(2):
        residuals = residual_maker(np.hstack([terms, spikes]), residuals) @ series
    return within_band, passing @ residuals


def one_regression(series, confounds, seconds=2.0, band=(0.008, 0.09)):
    """On the confounds, a trend and a cosine for each frequency outside the band."""
    volumes = len(series)
    time = np.arange(volumes)
    orders = [k for k in time if not band[0] <= k / (2 * volumes * seconds) <= band[1]]
    cosines = np.cos(np.pi * np.outer(time + 0.5, orders) / volumes)
    design = np.column_stack([confounds, time, cosines])
    return series - design @ np.linalg.lstsq(design, series)[0]

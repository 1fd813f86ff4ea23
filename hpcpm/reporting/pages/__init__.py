"""A page for each kind of result. ``page_for`` ties each to its analysis."""

from hpcpm.reporting.pages import cpm, describe, fit, permutation, recovery_and_power, validate

__all__ = ["cpm", "describe", "fit", "permutation", "recovery_and_power", "validate"]

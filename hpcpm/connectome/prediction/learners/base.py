"""What a learner is given, and what it must say and do."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, Literal, NamedTuple

import numpy as np

from hpcpm.connectome.prediction.networks import NETWORKS
from hpcpm.stats.covariates import Covariates

# What rounding leaves of a leverage of 1.
_NOTHING_LEFT = 1e-9


class FoldData(NamedTuple):
    """Every subject's values, without the confounds. Only those in ``training`` may be fitted.

    With "strengths", predictors are (column, level, strength, subject): each connectome's two signs
    in turn, perhaps with padding after the last subject.
    With "edges", they are (edge, subject), for one column at one level.
    """

    predictors: np.ndarray
    negative: np.ndarray  # (predictor,) bool
    outcomes: np.ndarray  # (column, subject), or (subject,) with "edges"
    training: np.ndarray  # (subject,) bool
    binary: bool
    confounds: Covariates


class LinearModel(NamedTuple):
    """A fitted learner. For a binary outcome it predicts the log odds."""

    intercepts: np.ndarray  # (..., network)
    weights: np.ndarray  # (..., network, predictor)

    def of(self, networks: slice) -> "LinearModel":
        return LinearModel(self.intercepts[..., networks], self.weights[..., networks, :])

    def predict(self, predictors: np.ndarray) -> np.ndarray:
        """(..., predictor, subject) to (..., network, subject)"""
        predicted = np.einsum("...np,...ps->...ns", self.weights, predictors)
        return np.add(predicted, self.intercepts[..., None], out=predicted)


class Spectrum(NamedTuple):
    """A kernel's eigenvalues and eigenvectors (subject, component)."""

    values: np.ndarray
    vectors: np.ndarray


class KernelFold(NamedTuple):
    """All other subjects train. The constant and the confounds are fitted without a penalty."""

    test: np.ndarray  # positions
    basis: np.ndarray  # (row, subject): orthonormal in training, and 0 for the test subjects
    basis_in_test: np.ndarray  # (row, test subject): the same functions of their confounds


def can_be_left_out(basis: np.ndarray) -> np.ndarray:
    """Not a subject who alone has some level of a confound, of whom the others can say nothing."""
    return np.sum(basis**2, axis=0) < 1 - _NOTHING_LEFT


class Learner:
    """Subclass one of the two kinds below."""

    #: Its predictors: the strengths, the selected edges themselves, or a kernel of all edges.
    needs: ClassVar[Literal["strengths", "edges", "kernel"]]
    #: What a report's methods say of it, and of its model of several connectomes.
    sentence: ClassVar[str]
    joint_sentence: ClassVar[str] = "The joint model took the selected edges of all connectomes."
    can_classify: ClassVar[bool] = False
    most_subjects: ClassVar[int] = 100_000
    #: The networks that it predicts from. The last is its whole model, which ``tune`` scores.
    networks: ClassVar[dict[str, tuple[bool, bool]]] = NETWORKS

    @property
    def selects(self) -> bool:
        return self.needs != "kernel"


class SelectingLearner(Learner, ABC):
    @abstractmethod
    def fit(self, data: FoldData) -> LinearModel:
        """A model for each network."""

    def final_model(self, model: LinearModel, strengths: np.ndarray) -> LinearModel:
        """One column's model at one level, with weights on its edges, which add to these."""
        return model

    def seconds(self, subjects: int, selected_edges: float) -> float:
        """What one fit adds to the time of selecting the edges and summing them."""
        return 0.0


class KernelLearner(Learner, ABC):
    """It fits a binary outcome as 0 and 1. Outcomes are (column, subject)."""

    needs = "kernel"
    networks: ClassVar = {"all": (True, True)}

    @abstractmethod
    def departures(
        self, spectrum: Spectrum, outcomes: np.ndarray, folds: Sequence[KernelFold]
    ) -> list[np.ndarray]:
        """Each fold's predictions (column, test subject), less what its basis explains of them."""

    @abstractmethod
    def coefficients(
        self, spectrum: Spectrum, outcomes: np.ndarray, fold: KernelFold
    ) -> np.ndarray:
        """The weight (column, subject) of each subject's row of the kernel."""

    @abstractmethod
    def seconds(self, subjects: int, tested: float, columns: int) -> float:
        """What one fold takes."""

    @abstractmethod
    def seconds_to_begin(self, subjects: int, columns: int) -> float:
        """What a call of ``departures`` takes beside its folds."""

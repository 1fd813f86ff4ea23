"""The choices that make one kind of CPM differ from another."""

from dataclasses import dataclass

from hpcpm.connectome.prediction import scoring
from hpcpm.connectome.prediction.learners import LEARNERS
from hpcpm.connectome.prediction.learners.base import Learner


@dataclass(frozen=True)
class Variant:
    """How to select and fit. Levels run from the loosest to the strictest.

    A field with the name of a keyword of ``cpm`` is given that keyword's value.
    """

    correlation: str
    model: str
    tune: bool
    inner_folds: int
    seed: int
    pooling: scoring.Pooling
    thresholds: tuple[float, ...]
    is_binary: bool
    #: Shares of the edges to keep at each end. If there are any, they take the thresholds' place.
    sparsities: tuple[float, ...] = ()

    @property
    def ranked(self) -> bool:
        return self.correlation == "spearman"

    @property
    def learner(self) -> Learner:
        return LEARNERS[self.model]

    @property
    def levels(self) -> int:
        return len(self.sparsities or self.thresholds) if self.has_levels else 1

    @property
    def has_levels(self) -> bool:
        return self.learner.selects and not self.tune

"""A fit's permutation tests, as blocks for the cluster."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from hpcpm.decision.blocks import SpanBlock
from hpcpm.decision.hierarchy.cell_tests import CellTests
from hpcpm.decision.hierarchy.em import Fit, fit_robust
from hpcpm.decision.hierarchy.formula_tests import BaselineFit, FormulaTests, Null, Randoms
from hpcpm.decision.hierarchy.population import Cohort, spans
from hpcpm.decision.hierarchy.sampling.chain import Sampler, Start
from hpcpm.decision.hierarchy.score_tests import Scores
from hpcpm.decision.options import FitSettings
from hpcpm.engine.analysis import Run
from hpcpm.stats.streams import generator
from hpcpm.store.results import Arrays

_FEWEST_SHUFFLES = 25  # in a block, since a block of refits adds one to start from


@dataclass(frozen=True)
class Shuffling(ABC):
    """How a study's terms are tested.

    A **scheme** is one way to shuffle the labels. All its shuffles start from one **baseline**,
    which is a fit that knows nothing of the tested term.
    """

    tests: FormulaTests | CellTests
    settings: FitSettings
    study: tuple[int, ...]  # tells apart studies that share the seed
    #: Sessions x shuffles: about half a second's work.
    block_size: ClassVar[int]

    @staticmethod
    def of(tests: FormulaTests | CellTests, settings: FitSettings, *study: int) -> "Shuffling":
        return (_ByScores if settings.is_sampled else _ByRefits)(tests, settings, study)

    @abstractmethod
    def baseline_of(self, scheme: int) -> int:
        """The number of the baseline that a scheme starts from."""

    @abstractmethod
    def fit_baseline(self, cohort: Cohort, number: int) -> Arrays:
        """From the whole study's cohort about one mean."""

    def statistics(self, cohort: Cohort, baseline: Arrays, scheme: int, shuffles: range) -> Null:
        """The tests of one scheme. Shuffle 0 is the real labels."""
        seed = self.settings.seed
        randoms = (
            generator(seed, "shuffle", *self.study, scheme, n) if n else None for n in shuffles
        )
        return self._null(cohort, baseline, scheme, randoms)

    @abstractmethod
    def _null(self, cohort: Cohort, baseline: Arrays, scheme: int, randoms: Randoms) -> Null: ...


class _ByScores(Shuffling):
    """Each term's baseline is the scores of a sampled fit of the other terms."""

    tests: FormulaTests
    block_size = 250_000

    def baseline_of(self, scheme: int) -> int:
        return scheme

    def fit_baseline(self, cohort: Cohort, number: int) -> Arrays:
        settings, start = self.settings, Start.of(cohort)
        sampler = Sampler.of(cohort, start, settings.full, settings.hyperpriors)
        random = generator(settings.seed, "reduced fit", *self.study, number)
        return Scores.without(self.tests.design, number, sampler, start, random)._asdict()

    def _null(self, cohort: Cohort, baseline: Arrays, scheme: int, randoms: Randoms) -> Null:
        return Scores(**baseline).statistics(self.tests.design, scheme, randoms)


class _ByRefits(Shuffling):
    """The EM runs again under every shuffle, from its one fit about one mean."""

    block_size = 15_000

    def baseline_of(self, scheme: int) -> int:
        return 0

    def fit_baseline(self, cohort: Cohort, number: int) -> Arrays:
        return fit_robust(cohort, self.settings.full).as_arrays()

    def _null(self, cohort: Cohort, baseline: Arrays, scheme: int, randoms: Randoms) -> Null:
        start = BaselineFit(cohort, Fit.from_arrays(baseline), self.settings.full)
        refits = self.tests.statistics(start, scheme, randoms)
        scores, converged = map(np.array, zip(*refits, strict=True))
        return Null(scores, converged[:, None].repeat(scores.shape[1], axis=1))


def permute(run: Run, shuffling: Shuffling, cohorts: list[Cohort], shuffles: range) -> list[Null]:
    """Every test under these shuffles, for each model's cohort about one mean."""
    scheme_of = shuffling.tests.scheme_of
    schemes = np.unique(scheme_of).tolist()
    blocks = [
        SpanBlock(f"{place}-{number}", place, scheme=number)
        for place in range(len(cohorts))
        for number in dict.fromkeys(map(shuffling.baseline_of, schemes))
    ]
    baselines = {
        (block.place, block.scheme): arrays
        for block, arrays in run.sweep("baselines", _baseline_block, (shuffling, cohorts), blocks)
    }
    size = max(_FEWEST_SHUFFLES, shuffling.block_size // len(cohorts[0].sessions))
    blocks = [
        SpanBlock(f"{place}-{scheme}-{span.start}", place, span, scheme)
        for place in range(len(cohorts))
        for scheme in schemes
        for span in spans(len(shuffles), size)
    ]
    shape = len(shuffles), len(scheme_of)
    nulls = [
        Null(np.empty((*shape, len(cohort.model.parameters))), np.empty(shape, bool))
        for cohort in cohorts
    ]
    inputs = shuffling, cohorts, baselines, shuffles
    for block, arrays in run.sweep("permutations", _shuffle_block, inputs, blocks):
        places = slice(block.span.start, block.span.stop), scheme_of == block.scheme
        for name, values in nulls[block.place]._asdict().items():
            values[places] = arrays[name]
    return nulls


def _baseline_block(inputs: tuple[Shuffling, list[Cohort]], block: SpanBlock) -> Arrays:
    shuffling, cohorts = inputs
    return shuffling.fit_baseline(cohorts[block.place], block.scheme)


def _shuffle_block(
    inputs: tuple[Shuffling, list[Cohort], dict[tuple[int, int], Arrays], range], block: SpanBlock
) -> Arrays:
    shuffling, cohorts, baselines, shuffles = inputs
    baseline = baselines[block.place, shuffling.baseline_of(block.scheme)]
    own = shuffles[block.span.start : block.span.stop]
    return shuffling.statistics(cohorts[block.place], baseline, block.scheme, own)._asdict()

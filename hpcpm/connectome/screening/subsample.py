"""The subjects who train in any of some folds, ranked among themselves.

An inner CV leaves out the outer fold's test subjects. Ranks without them are closer to each inner
fold's own, so fewer edges are borderline.
"""

from collections.abc import Sequence

import numpy as np

from hpcpm.compiling import kernel
from hpcpm.connectome.screening.fold_ranks import Reranking, plan_reranking, rerank
from hpcpm.connectome.screening.held_out import HeldOut
from hpcpm.connectome.screening.proxies import SampleRows, sample_rows
from hpcpm.connectome.screening.scratch import Scratch
from hpcpm.stats.folds import Split
from hpcpm.stats.ranks import rank_type


class Subsample:
    def __init__(self, splits: Sequence[Split]) -> None:
        trains = np.any([split.training for split in splits], axis=0)
        self.subjects, self.is_whole = np.flatnonzero(trains).astype(np.uint32), trains.all()
        self.splits = [
            Split(training, np.flatnonzero(~training))
            for training in (split.training[trains] for split in splits)
        ]
        others = np.flatnonzero(~trains).astype(np.uint32)
        self._reranking = plan_reranking(
            HeldOut(others[None], np.array([len(others)])), len(trains)
        )

    def ranks(self, scores: SampleRows, scratch: Scratch) -> SampleRows:
        count = len(self.subjects)
        ranks = scratch.empty("subsample", (len(scores.values), count), rank_type(count))
        _rerank_rows(scores.values, self._reranking, self.subjects, ranks)
        return sample_rows(ranks, ranked=True, ranks=ranks)


@kernel(reorder_sums=True)
def _rerank_rows(ranks: np.ndarray, plan: Reranking, subjects: np.ndarray, out: np.ndarray) -> None:
    for row in range(len(ranks)):
        rerank(ranks[row], plan, 0, subjects, out[row])

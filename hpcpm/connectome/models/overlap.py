"""Whether two studies that share ids share people, as second scans would."""

import numpy as np
import pandas as pd
from scipy import special

from hpcpm.connectome.prediction.scoring import rho

# Two studies may both number their patients first, or take their sites in turn. Their outcomes then
# also agree when the ids are moved along by up to this many, which sets the bar.
_FARTHEST_SHIFT = 12
# Many studies number their subjects alike, and a refusal stops the work. Each of these bars is
# passed by accident a few times in 100,000.
_P_OF_EQUAL_VALUES, _STANDARD_ERRORS = 1e-5, 2.5


def are_same_people(first: pd.Series, second: pd.Series) -> bool:
    """Whether these outcomes, by id, agree far better under the same id than under its neighbours.

    Equal values show even a few of the same people, and a correlation an outcome measured again.
    """
    first, second = first.dropna(), second.dropna()
    shared = sorted(first.index.intersection(second.index), key=lambda id_: (len(id_), id_))
    if not (count := len(shared)):
        return False
    before, now = first[shared].to_numpy(), second[shared].to_numpy()
    # Row 0 pairs each id with itself, and the other rows pair it with a neighbour.
    shifted = np.array([np.roll(now, shift) for shift in range(min(count, _FARTHEST_SHIFT + 1))])
    equal, correlation = np.sum(before == shifted, axis=1), np.abs(rho(before, shifted))
    by_chance = (first.value_counts(normalize=True) * second.value_counts(normalize=True)).sum()
    # The binomial chance of at least as many equal values.
    p = special.bdtrc(equal[0] - 1, count, max(by_chance, equal[1:].max(initial=0) / count))
    # In standard errors, since that of a correlation is about 1 / sqrt(count).
    margin = (correlation[0] - correlation[1:].max(initial=0)) * np.sqrt(count)
    return bool(p < _P_OF_EQUAL_VALUES or margin > _STANDARD_ERRORS)

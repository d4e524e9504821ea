"""Significance tests of greedy actions, from any learner's Q, standard errors and visits.

The constants were set by simulation: `benchmarks/settled.py` measures their error rates.
"""

import numpy as np
from scipy.special import stdtrit

from monteq.core.arrays import Bools, Floats, Ints

# Stricter than a single test's, since a map makes hundreds of choices, each the best of several.
CONFIDENCE = 0.995
# A few returns may agree by chance, and a learner then stops trying that action. So each
# return is taken to have this many times the variance of its state's returns,
POOLED_VARIANCE_FACTOR = 3
# but to deviate by no more than this many gaps. Past some 50 visits, an action's own error decides.
MAX_DEVIATION_IN_GAPS = 2
RELATIVE_TOLERANCE = 1e-9  # of a value


@np.errstate(all="ignore")
def find_rival_actions(
    q: Floats, errors: Floats, visits: Ints, legal: Bools, chosen: Ints
) -> Bools:
    """The other legal actions that are not significantly worse than each state's chosen one.

    An action that is untried, or has no error bar, is never ruled out, and rules out no other.
    """

    def select_chosen(table: Floats | Ints) -> Floats:
        return np.take_along_axis(table, chosen[:, None], axis=1).astype(float)

    gaps = select_chosen(q) - q
    counts = np.where(np.isnan(errors), 0, visits).astype(float)
    pooled_variances = np.nansum((errors * counts) ** 2, axis=1) / counts.sum(axis=1)
    prior_variances = np.minimum(
        POOLED_VARIANCE_FACTOR * pooled_variances[:, None], (MAX_DEVIATION_IN_GAPS * gaps) ** 2
    )
    variances = np.maximum(errors**2, prior_variances / visits)
    variances += np.maximum(select_chosen(errors) ** 2, prior_variances / select_chosen(visits))

    degrees_of_freedom = np.maximum(np.maximum(counts - 1, 0).sum(axis=1, keepdims=True), 1)
    margins = stdtrit(degrees_of_freedom, CONFIDENCE) * np.sqrt(
        variances
    ) + RELATIVE_TOLERANCE * np.abs(select_chosen(q))
    return np.asarray(legal & (np.arange(q.shape[1]) != chosen[:, None]) & ~(gaps > margins))

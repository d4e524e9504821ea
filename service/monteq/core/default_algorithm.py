"""The algorithm of a learner that names none. It depends only on the MDP's spec."""

from monteq.core.mdp import Mdp
from monteq.schemas.algorithms import AlgorithmName

# Beyond this many state-action pairs, most are visited too rarely for a table to learn them.
MAX_DEFAULT_TABLE_CELLS = 50_000


def select_default_algorithm(mdp: Mdp) -> AlgorithmName:
    """Binned dimensions are a request for a table, and a single dimension has no structure."""
    is_large_product = (
        len(mdp.state_dimensions) > 1
        and not mdp.binned_axes
        and mdp.states.size * mdp.actions.size > MAX_DEFAULT_TABLE_CELLS
    )
    return "fitted_q" if is_large_product or not mdp.is_enumerable else "empirical_model"

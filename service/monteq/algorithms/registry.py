"""The class that implements each algorithm name."""

from monteq.algorithms.base import Algorithm
from monteq.algorithms.fitted_q.algorithm import FittedQAlgorithm
from monteq.algorithms.model_based.algorithm import ModelBasedAlgorithm
from monteq.algorithms.monte_carlo.algorithm import MonteCarloAlgorithm
from monteq.algorithms.monte_carlo.config import ALGORITHM_VARIANTS
from monteq.algorithms.q_lambda.algorithm import QLambdaAlgorithm
from monteq.algorithms.tabular import TabularAlgorithm
from monteq.core.fixed_policy import FixedPolicy
from monteq.core.mdp import Mdp
from monteq.schemas.algorithms import AlgorithmName
from monteq.schemas.learners import LearnerSpec

ALGORITHM_CLASSES: dict[AlgorithmName, type[Algorithm]] = {
    **dict.fromkeys(ALGORITHM_VARIANTS, MonteCarloAlgorithm),
    "mc_control": QLambdaAlgorithm,
    "empirical_model": ModelBasedAlgorithm,
    "fitted_q": FittedQAlgorithm,
}


def create_tabular_algorithm(
    mdp: Mdp, spec: LearnerSpec, input_policy: FixedPolicy | None = None
) -> TabularAlgorithm:
    algorithm = create_algorithm(mdp, spec, input_policy)
    assert isinstance(algorithm, TabularAlgorithm)
    return algorithm


def create_algorithm(
    mdp: Mdp, spec: LearnerSpec, input_policy: FixedPolicy | None = None
) -> Algorithm:
    """Return an empty learner state. `input_policy` is the target, baseline or initial policy."""
    return ALGORITHM_CLASSES[spec.algorithm](
        mdp, spec.apply_defaults(None if mdp.average_reward else mdp.gamma), input_policy
    )

"""A Monte Carlo learner's settings, in the numeric form that kernels read."""

from typing import NamedTuple

from monteq.schemas.algorithms import AlgorithmName
from monteq.schemas.learners import Estimator, LearnerSpec, Visits

ON_POLICY, OFF_POLICY_PREDICTION, OFF_POLICY_CONTROL = range(3)
NO_VARIANT = -1  # `mc_control` shares these settings but has its own sweep
FIRST_VISIT, EVERY_VISIT, INITIAL_VISIT = range(3)
(
    WEIGHTED,
    ORDINARY,
    PER_DECISION,
    DISCOUNTING_AWARE_WEIGHTED,
    DISCOUNTING_AWARE_ORDINARY,
    DOUBLY_ROBUST,
) = range(6)

ALGORITHM_VARIANTS: dict[AlgorithmName, int] = {
    "mc_prediction": ON_POLICY,
    "mc_basic": ON_POLICY,
    "mc_exploring_starts": ON_POLICY,
    "mc_epsilon_greedy": ON_POLICY,
    "off_policy_prediction": OFF_POLICY_PREDICTION,
    "off_policy_control": OFF_POLICY_CONTROL,
}
_VISIT_MODE_CODES: dict[Visits, int] = {
    "first": FIRST_VISIT,
    "every": EVERY_VISIT,
    "initial": INITIAL_VISIT,
}
_ESTIMATOR_CODES: dict[Estimator, int] = {
    "weighted": WEIGHTED,
    "ordinary": ORDINARY,
    "per_decision": PER_DECISION,
    "discounting_aware_weighted": DISCOUNTING_AWARE_WEIGHTED,
    "discounting_aware_ordinary": DISCOUNTING_AWARE_ORDINARY,
    "doubly_robust": DOUBLY_ROBUST,
}


class SweepConfig(NamedTuple):
    """An unset number is 0."""

    variant: int  # selects the function in `textbook_algorithms`
    gamma: float
    visit_mode: int
    estimator: int
    recency: float
    step_size: float
    bootstraps: bool
    is_prediction: bool  # evaluates a fixed policy, and stores V as well as Q
    resets_each_batch: bool  # each batch's means replace the previous ones
    epsilon: float  # of the policy whose V a control learner reports
    epsilon_decay: float

    @classmethod
    def from_spec(cls, spec: LearnerSpec) -> SweepConfig:
        variant = ALGORITHM_VARIANTS.get(spec.algorithm, NO_VARIANT)
        return cls(
            variant=variant,
            gamma=spec.discount,
            visit_mode=_VISIT_MODE_CODES[spec.visits or "first"],
            estimator=_ESTIMATOR_CODES[spec.estimator or "weighted"],
            recency=float(spec.recency or 0),
            step_size=float(spec.step_size or 0),
            bootstraps=spec.bootstraps,
            is_prediction=spec.evaluates,
            resets_each_batch=spec.traits.batchwise,
            epsilon=float(spec.epsilon or 0) if variant == ON_POLICY else 0.0,
            epsilon_decay=float(spec.epsilon_decay or 0),
        )

    @property
    def uses_ratios(self) -> bool:
        return self.variant in (OFF_POLICY_PREDICTION, OFF_POLICY_CONTROL)

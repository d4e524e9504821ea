"""The one policy evaluator, behind both `/evaluation` and `/compare`.

`policy_comparison` scores candidates in two passes over a log. The first fills
`transition_counts`, from which `empirical_mdp` builds a model. The second accumulates each
estimator's `influence` terms: `direct_method` and `doubly_robust`. `estimator_selection` and
`diagnostics` then select an estimator or withhold the value, `maximization_bias` corrects a policy
that was learned from the same log, and `comparison_result` formats the answer.

`learners` connects this to a tabular learner. A textbook prediction learner reports its own
running estimate, through `importance_sampling`.
"""

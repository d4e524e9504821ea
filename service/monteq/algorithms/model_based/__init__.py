"""`empirical_model`: estimate an MDP from transition counts, and plan on it.

Start at `algorithm.ModelUpdate`, which takes a batch through these steps:

1. `counts` accumulates statistics for each distinct transition. `drift_detection` decays or
   reweights them when old steps are no longer representative.
2. `planner` propagates Bellman backups through the greedy plan (`safe_improvement`) and the
   optimistic plan (`exploration`). Both get their per-action statistics from `posterior`.
3. Periodically, `hyperparameters` and `probability_prior` refit the priors, and `empirical_mdp`
   solves the greedy plan exactly.

All tunable numbers are in `constants`. The compiled loops share one `layout.PlannerState`.

`readers` reads policies from the plans, and
solves for values on demand: `policy_evaluation` evaluates a policy in the `empirical_mdp`, for
`value_tables`. Those modules and `headroom` need SciPy, and are imported on first use to keep
start-up fast.
"""

"""The regret of scikit-learn's purchase models on the offer logs. Both are given the margins."""

import time

import numpy as np
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks.features.offers import MARGINS, OFFER_TASKS, OFFERS, OfferLog
from benchmarks.features.results import RESULTS_DIRECTORY, save_row
from benchmarks.features.task import PolicyFunction


def fit_logistic_regression(log: OfferLog) -> PolicyFunction:
    """Fit one model for each offer."""
    models = [
        make_pipeline(StandardScaler(), LogisticRegression()).fit(
            log.states[log.actions == action], log.rewards[log.actions == action] > 0
        )
        for action in range(len(OFFERS))
    ]
    return lambda states, illegal: select_offers([item.predict_proba(states) for item in models])


def fit_boosted_trees(log: OfferLog) -> PolicyFunction:
    """Fit one model with the offer as a categorical feature, and early stopping."""
    model = HistGradientBoostingClassifier(
        max_iter=1000, max_leaf_nodes=8, categorical_features=[0], random_state=0
    ).fit(np.column_stack([log.actions, log.states]), log.rewards > 0)
    return lambda states, illegal: select_offers(
        [model.predict_proba(np.insert(states, 0, action, 1)) for action in range(len(OFFERS))]
    )


def select_offers(class_probabilities: list[np.ndarray]) -> np.ndarray:
    return (np.array(class_probabilities)[:, :, 1].T * MARGINS).argmax(axis=1)


def main() -> None:
    methods = {"logistic_regression": fit_logistic_regression, "boosted_trees": fit_boosted_trees}
    for task in OFFER_TASKS:
        for method, fit_policy in methods.items():
            for seed in range(5):
                log, start_time = task.generate_log(seed), time.process_time()
                policy = fit_policy(log)
                row = {"task": task.name, "method": method, "seed": seed}
                row["cpu_seconds"] = time.process_time() - start_time
                row["regret"] = task.score_policy(policy)[1]
                save_row(RESULTS_DIRECTORY / "offer_peers.csv", row)


if __name__ == "__main__":
    main()

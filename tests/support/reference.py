"""A slow reference implementation of the Monte Carlo methods, from the textbook definitions.

It uses no recurrence or running mean: every return and importance ratio is an explicit sum or
product, every sample is stored, and an estimate is Σ w·y / Σ w over targets y with weights w.
"""

import math
from collections import defaultdict
from dataclasses import dataclass

STATE_VALUE_KEY = "V"  # replaces the action in the key of a state-value cell


@dataclass
class Sample:
    episode: int
    target: float
    weight: float
    tail_discount: float


class ReferenceLearner:
    def __init__(self, states, actions, settings):
        self.states, self.actions, self.settings = range(states), range(actions), settings
        self.algorithm, self.gamma = settings["algorithm"], settings["gamma"]
        self.is_prediction = self.algorithm.endswith("prediction")
        self.samples = defaultdict(list)
        self.reported_legal_actions = defaultdict(set)
        self.episodes = self.skipped = 0

    def compute_weights(self, cell):
        """Return each sample's current weight, after the decay applied by later samples."""
        samples, weights = self.samples[cell], []
        alpha = self.settings.get("step_size")
        for n, sample in enumerate(samples, 1):
            if alpha:
                weights = [weight * (1 - alpha) for weight in weights] + [alpha if n > 1 else 1]
                continue
            mean_tail_discount = sum(earlier.tail_discount for earlier in samples[:n]) / n
            recency = max(
                self.settings["recency"],
                min(mean_tail_discount / (1 - mean_tail_discount), 1000)
                if mean_tail_discount < 1
                else 1000,
            )
            weights = [weight * (n - 1) / (n - 1 + recency) for weight in weights] + [sample.weight]
        return weights

    def compute_mean(self, cell):
        weights = self.compute_weights(cell)
        if not weights:
            return None
        pairs = zip(weights, self.samples[cell], strict=True)
        return math.fsum(weight * sample.target for weight, sample in pairs) / math.fsum(weights)

    def compute_standard_error(self, cell):
        weights, mean, residuals = (
            self.compute_weights(cell),
            self.compute_mean(cell),
            defaultdict(float),
        )
        for weight, sample in zip(weights, self.samples[cell], strict=True):
            residuals[sample.episode] += weight * (sample.target - mean)
        if (n := len(residuals)) < 2:
            return None
        return math.sqrt(n / (n - 1) * sum(r**2 for r in residuals.values())) / sum(weights)

    def get_legal_actions(self, state):
        return sorted(self.reported_legal_actions[state]) or self.actions

    def get_action_values(self, state):
        return {
            a: self.compute_mean((state, a))
            for a in self.get_legal_actions(state)
            if self.samples[state, a]
        }

    def get_greedy_action(self, state):
        action_values = self.get_action_values(state)
        return max(action_values, key=action_values.get, default=None)

    def compute_state_value(self, state):
        if self.is_prediction:
            return self.compute_mean((state, STATE_VALUE_KEY))
        if not (action_values := self.get_action_values(state)):
            return None
        epsilon = self.settings["epsilon"] if self.algorithm == "mc_epsilon_greedy" else 0
        if decay := self.settings.get("epsilon_decay"):
            epsilon *= decay / (decay + sum(len(self.samples[state, a]) for a in self.actions))
        probabilities = dict.fromkeys(action_values, epsilon / len(self.get_legal_actions(state)))
        probabilities[self.get_greedy_action(state)] += 1 - epsilon
        return sum(probabilities[a] * action_values[a] for a in action_values) / sum(
            probabilities.values()
        )

    def learn(self, batch):
        self.reset_cells = set()
        for episode in batch:
            self.episodes += 1
            for state, legal_actions in zip(
                episode["states"], episode.get("legal_actions", ()), strict=False
            ):
                self.reported_legal_actions[state].update(legal_actions)
            self.bootstrapped = episode["truncated"] and self.settings["truncation"] == "bootstrap"
            bootstrap_value = (
                self.compute_state_value(episode["states"][-1]) if self.bootstrapped else 0
            )
            if bootstrap_value is None and self.gamma == 1:
                self.skipped += 1
            else:
                self._learn_episode(episode, bootstrap_value or 0)

    def _learn_episode(self, episode, bootstrap_value):
        pairs = list(zip(episode["states"], episode["actions"], strict=False))
        states, weight = [state for state, _ in pairs], 1
        previous_q = {
            (s, a): self.compute_mean((s, a)) or 0 for s in self.states for a in self.actions
        }
        for t in reversed(range(len(pairs))):
            tail_discount = (
                self._compute_discount(episode, t, len(pairs)) if self.bootstrapped else 0
            )
            if self.algorithm == "off_policy_prediction":
                q_target, v_target = (
                    self._compute_weighted_target(
                        episode, t, include_first_ratio, bootstrap_value, previous_q
                    )
                    for include_first_ratio in (False, True)
                )
            else:
                q_target = v_target = self._compute_return(episode, t, bootstrap_value), weight
            if self._should_count_visit(pairs, t):
                self._add_sample(pairs[t], *q_target, tail_discount)
            if self.is_prediction and self._should_count_visit(states, t):
                self._add_sample((states[t], STATE_VALUE_KEY), *v_target, tail_discount)
            if self.is_prediction and t == 0 and not episode.get("continued"):
                self._add_sample("pooled", *v_target, tail_discount)
            if self.algorithm == "off_policy_control":
                if self.get_greedy_action(states[t]) != episode["actions"][t]:
                    break
                weight /= episode["behavior_probabilities"][t]

    def _should_count_visit(self, visited, t):
        is_first_visit = visited[t] not in visited[:t]
        return {"first": is_first_visit, "every": True, "initial": t == 0}[self.settings["visits"]]

    def _add_sample(self, cell, target, weight, tail_discount):
        if self.algorithm == "mc_basic" and cell not in self.reset_cells:
            self.reset_cells.add(cell)
            self.samples[cell] = []
        if weight > 0:
            self.samples[cell].append(Sample(self.episodes, target, weight, tail_discount))

    def _compute_return(self, episode, t, bootstrap_value):
        future_rewards = enumerate([*episode["rewards"][t:], bootstrap_value], t)
        return sum(self._compute_discount(episode, t, k) * reward for k, reward in future_rewards)

    def _compute_discount(self, episode, t, k):
        """Return the discount from the start of step t to the start of step k."""
        return self.gamma ** (sum(episode["durations"][t:k]) if "durations" in episode else k - t)

    def _get_target_probabilities(self, episode, t):
        """Return the target policy at step t, renormalized over the legal actions."""
        row = self.settings["target_policy"]["probabilities"][episode["states"][t]]
        legal = episode["legal_actions"][t] if "legal_actions" in episode else self.actions
        total = sum(row[a] for a in legal)
        return [(a in legal) * (row[a] / total if total else 1 / len(legal)) for a in self.actions]

    def _compute_weighted_target(
        self, episode, t, include_first_ratio, bootstrap_value, previous_q
    ):
        """Return (target, weight) per Sutton and Barto 5.5, 5.8 and 5.9, or Jiang and Li (2016)."""
        rewards, end = episode["rewards"], len(episode["rewards"])
        policy = [self._get_target_probabilities(episode, k) for k in range(end)]
        pairs = list(zip(episode["states"], episode["actions"], strict=False))
        ratios = [
            policy[k][a] / episode["behavior_probabilities"][k] for k, (_, a) in enumerate(pairs)
        ]

        def get_discount(k, start=t):
            return self._compute_discount(episode, start, k)

        def compute_ratio(last):
            return math.prod(ratios[t if include_first_ratio else t + 1 : last + 1])

        estimator = self.settings["estimator"]
        if estimator == "weighted":
            return self._compute_return(episode, t, bootstrap_value), compute_ratio(end - 1)
        if estimator == "ordinary":
            return compute_ratio(end - 1) * self._compute_return(episode, t, bootstrap_value), 1
        if estimator.startswith("discounting_aware"):
            flat_returns = [
                (
                    (get_discount(mean_tail_discount - 1) - get_discount(mean_tail_discount))
                    * compute_ratio(mean_tail_discount - 1),
                    sum(rewards[t:mean_tail_discount]),
                )
                for mean_tail_discount in range(t + 1, end)
            ]
            full_return = sum(rewards[t:]) + get_discount(end, start=end - 1) * bootstrap_value
            flat_returns.append((get_discount(end - 1) * compute_ratio(end - 1), full_return))
            total, weight = sum(w * g for w, g in flat_returns), sum(w for w, _ in flat_returns)
            return (total, 1) if estimator.endswith("ordinary") else (total / (weight or 1), weight)

        total = sum(get_discount(k) * compute_ratio(k) * rewards[k] for k in range(t, end))
        total += get_discount(end) * compute_ratio(end - 1) * bootstrap_value
        if estimator == "doubly_robust":
            for k in range(t if include_first_ratio else t + 1, end):
                state = pairs[k][0]
                expected = sum(policy[k][a] * previous_q[state, a] for a in self.actions)
                total += get_discount(k) * (
                    compute_ratio(k - 1) * expected - compute_ratio(k) * previous_q[pairs[k]]
                )
        return total, 1

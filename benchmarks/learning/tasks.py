"""The registry of benchmark tasks and their episode counts."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial

from benchmarks.learning import (
    ablation_tasks,
    binned_tasks,
    classic_tasks,
    custom_tasks,
    public_tasks,
)
from benchmarks.learning.binned_tasks import BinnedTask
from benchmarks.learning.dynamics import Floats, Task

AnyTask = Task | BinnedTask


@dataclass(frozen=True)
class Trial:
    create_task: Callable[[], AnyTask]
    episode_count: int
    # For offline trials: the behavior policy that replaces the learner's.
    create_logged_policy: Callable[[Task], Floats] | None = None
    seed_multiplier: int = 1  # above 1 for tasks with high variance between seeds
    has_costs: bool = True  # False if every policy is optimal

    def expand_seeds(self, seeds: range) -> range:
        return range(seeds.start * self.seed_multiplier, seeds.stop * self.seed_multiplier)

    @cached_property
    def task(self) -> AnyTask:
        return self.create_task()

    @property
    def is_average_reward(self) -> bool:
        return isinstance(self.task, Task) and self.task.is_average_reward

    @cached_property
    def logged_policy(self) -> Floats | None:
        return (
            self.create_logged_policy(self.task)
            if self.create_logged_policy and isinstance(self.task, Task)
            else None
        )


def _create_toy_text_trial(name: str, episode_count: int) -> dict[str, Trial]:
    return {name: Trial(partial(public_tasks.load_toy_text, name), episode_count)}


def _create_undiscounted_frozen_lake() -> Task:
    return replace(public_tasks.load_toy_text("FrozenLake-v1"), gamma=1.0)


GYMNASIUM_TRIALS = {
    "Blackjack-v1": Trial(public_tasks.create_blackjack, 36_204),
    **_create_toy_text_trial("FrozenLake-v1", 2263),
    **_create_toy_text_trial("FrozenLake8x8-v1", 9051),
    **_create_toy_text_trial("CliffWalking-v1", 566),
    **_create_toy_text_trial("CliffWalkingSlippery-v1", 2263),
    **_create_toy_text_trial("Taxi-v4", 6400),
}
TUNING_TRIALS = {
    "bandit": Trial(classic_tasks.create_bandit, 1600, seed_multiplier=5),
    "noisy-bandit": Trial(partial(classic_tasks.create_bandit, noise=1), 9051, seed_multiplier=5),
    "deep-sea": Trial(partial(classic_tasks.create_deep_sea, 20), 1600),
    "stochastic-deep-sea": Trial(
        partial(classic_tasks.create_deep_sea, 10, slip_probability=0.1), 3200
    ),
    "catch": Trial(classic_tasks.create_catch, 1600),
    "tic-tac-toe": Trial(classic_tasks.create_tic_tac_toe, 9051),
    "river": Trial(custom_tasks.create_river, 400),
    "noisy-grid": Trial(custom_tasks.create_noisy_grid, 1600),
    "corridor": Trial(custom_tasks.create_corridor, 400),
    "random-graph": Trial(custom_tasks.create_random_graph, 1600),
    "machine": Trial(custom_tasks.create_machine, 566),
    "lost-sales": Trial(custom_tasks.create_lost_sales, 2263),
    "forest": Trial(classic_tasks.create_forest, 400),
    "chain": Trial(classic_tasks.create_chain, 400),
    "mine": Trial(custom_tasks.create_mine, 400),
    "adverts": Trial(custom_tasks.create_adverts, 25_600),
    "noise": Trial(custom_tasks.create_noise_task, 1131, has_costs=False),
    "MountainCar-v0": Trial(binned_tasks.create_mountain_car, 1600),
    "CartPole-v1": Trial(binned_tasks.create_cart_pole, 1131),
    "lake-log": Trial(
        _create_undiscounted_frozen_lake, 12_800, create_logged_policy=Task.build_uniform_policy
    ),
}
# These were held out once, but have since been used to check changes.
REGRESSION_TRIALS = {
    "offers": Trial(custom_tasks.create_offers, 25_600),
    "RiverSwim": Trial(classic_tasks.create_river_swim, 400),
    "windy-grid": Trial(classic_tasks.create_windy_grid, 1131),
    "gambler": Trial(classic_tasks.create_gambler, 36_204),
    "inventory": Trial(custom_tasks.create_inventory, 800),
    "rooms": Trial(custom_tasks.create_four_rooms, 800),
    "ladder": Trial(custom_tasks.create_ladder, 400),
    "stages": Trial(custom_tasks.create_stages, 9051),
    "admission": Trial(custom_tasks.create_admission_control, 800),
    "pricing": Trial(custom_tasks.create_pricing, 3200),
    "battery": Trial(custom_tasks.create_battery, 800),
    "parking": Trial(custom_tasks.create_parking, 1600),
    "Acrobot-v1": Trial(binned_tasks.create_acrobot, 800),
    "Pendulum-v1": Trial(binned_tasks.create_pendulum, 1131),
    "inventory-log": Trial(
        custom_tasks.create_inventory, 800, create_logged_policy=Task.build_uniform_policy
    ),
}
# These are slow, and no algorithm reaches 5% regret: compare the final regret.
SEPSIS = "ICU-Sepsis"
SEPSIS_TRIALS = {
    SEPSIS: Trial(public_tasks.load_icu_sepsis, 204_800),
    "clinicians-log": Trial(
        public_tasks.load_icu_sepsis,
        204_800,
        create_logged_policy=lambda _: public_tasks.load_clinician_policy(),
    ),
}
# The remaining groups compare versions of a learner, and have no peers.
ABLATION_TRIALS = {
    "key-door": Trial(ablation_tasks.create_key_door, 283),
    "service-rate": Trial(ablation_tasks.create_service_rate, 200),
    "perishables": Trial(ablation_tasks.create_perishables, 800),
    "roads": Trial(ablation_tasks.create_roads, 566),
    "funnel": Trial(ablation_tasks.create_funnel, 9051),
}
# Do not tune any default on these tasks.
VALIDATION_TRIALS = {
    "dispatch": Trial(ablation_tasks.create_dispatch, 566),
    "fishery": Trial(ablation_tasks.create_fishery, 200),
    "hanoi": Trial(ablation_tasks.create_hanoi, 200),
}
WARM_START_TRIALS = {"zipkin": Trial(ablation_tasks.create_zipkin_inventory, 800)}
TRIAL_GROUPS = {
    "gymnasium": GYMNASIUM_TRIALS,
    "tuning": TUNING_TRIALS,
    "sepsis": SEPSIS_TRIALS,
    "regression": REGRESSION_TRIALS,
    "ablation": ABLATION_TRIALS,
    "validation": VALIDATION_TRIALS,
}
PEER_TRIALS = GYMNASIUM_TRIALS | TUNING_TRIALS | SEPSIS_TRIALS | REGRESSION_TRIALS
TRIALS = PEER_TRIALS | ABLATION_TRIALS | VALIDATION_TRIALS | WARM_START_TRIALS


def load_task(name: str) -> Task:
    return TRIALS[name].task


def expand_group_names(names: list[str]) -> list[str]:
    """Replace each group name in `names` with the names of its tasks."""
    return [task for name in names for task in TRIAL_GROUPS.get(name, [name])]

"""The simulator's interface: samples actions locally, and sends episodes in batches."""

import math
import random
import warnings
from bisect import bisect
from collections.abc import Hashable, Sequence
from contextlib import suppress
from typing import Any, NoReturn, Self, SupportsFloat, get_args

from monteq.client.batch_scheduler import BatchScheduler
from monteq.client.connection import JsonObject
from monteq.client.function_policy import FunctionPolicy
from monteq.client.outbox import Outbox
from monteq.client.policy import Policy
from monteq.client.samplers import (
    FunctionSampler,
    LegalActions,
    NetworkSampler,
    NetworkSegment,
    Sampler,
    TableSampler,
)
from monteq.client.session import LearnerSession
from monteq.client.tables import Element, to_hashable, to_hashable_tuple
from monteq.core import stepping
from monteq.errors import InvalidInput, MonteqError, format_value
from monteq.schemas.fields import MAX_DURATION
from monteq.schemas.reads import PolicyKind


class Recorder:
    """Sends episodes in batches, and flushes on leaving a `with` block. Not thread-safe.

    Given a policy kind, it follows the learner's policy of that kind, refreshed after each batch.
    With a seed, and no other writer to the learner, a run is reproducible.
    """

    def __init__(
        self,
        session: LearnerSession,
        policy: Policy | FunctionPolicy | PolicyKind,
        epsilon: float | None,
        seed: int | None,
        batch_steps: int | None,
        tag: str | None,
    ) -> None:
        is_fixed = isinstance(policy, Policy | FunctionPolicy)
        if not is_fixed and policy not in get_args(PolicyKind):
            kinds = ", ".join(get_args(PolicyKind))
            raise InvalidInput(
                f"policy must be a Policy, a function or one of {kinds}, got {format_value(policy)}"
            )
        if is_fixed and epsilon is not None:
            raise InvalidInput("epsilon applies only to a policy kind, not to a fixed Policy")
        self._info, self._mdp = session.refresh_info(), session.mdp
        self._needs_probabilities = self._info.traits.needs_probabilities
        rng = random.Random(seed)
        self._random = rng.random
        self._outbox = Outbox(session, tag)
        self._scheduler = BatchScheduler(self._info, self._mdp, batch_steps)

        self._sampler: Sampler
        self._distribution_cache: dict[Hashable, stepping.CategoricalDistribution] = {}
        if isinstance(policy, FunctionPolicy):
            self._sampler = FunctionSampler(session, policy)
        elif isinstance(policy, str) and self._info.algorithm == "fitted_q":
            self._sampler = NetworkSampler(session, self._scheduler, policy, epsilon, rng)
        else:
            self._sampler = TableSampler(session, self._scheduler, policy, epsilon, rng)
            self._distribution_cache = self._sampler.cache

        self._unfinished_episodes: dict[Episode, None] = {}
        self._buffer: list[JsonObject] = []
        self._buffered_steps = 0
        self.steps = 0  # in this recorder's finished episodes and segments

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exc_type: type[BaseException] | None, *exc_info: object) -> None:
        if exc_type is None:
            self.close()
        elif not self._outbox.unsent_batches:  # save the episodes, unless a send raised the error
            with suppress(MonteqError):
                self.close()

    def __del__(self) -> None:
        if unsent_steps := getattr(self, "_buffered_steps", 0):  # __init__ may have raised
            warnings.warn(
                f"{unsent_steps:,} recorded steps were never sent to {self._info.name}: "
                "use the recorder in a `with` block, or call close()",
                stacklevel=1,
            )

    @property
    def policy(self) -> Policy:
        """The current policy as a table. Raises InvalidInput if the states cannot be listed."""
        return self._sampler.get_policy()

    def episode(self) -> Episode:
        episode = Episode(self, self._scheduler.first_segment_steps)
        self._unfinished_episodes[episode] = None
        return episode

    def flush(self) -> None:
        """Send the finished episodes now.

        An episode that the service rejects is dropped. After any other error, call this again.
        """
        episodes, self._buffer = self._buffer, []
        self._scheduler.record_batch(episodes)
        self._buffered_steps = 0
        if episodes or self._outbox.unsent_batches:
            self._sampler.invalidate_policy()
        self._outbox.send(episodes)

    def close(self) -> None:
        """Send everything. An unfinished episode is truncated in its last known state."""
        segments = list(
            filter(None, map(Episode._close_unfinished, list(self._unfinished_episodes)))
        )
        can_bootstrap = self._info.truncation == "bootstrap"
        if can_bootstrap:
            self._buffer += segments
        self.flush()
        if segments and not can_bootstrap:
            warnings.warn(
                f"{len(segments):,} unfinished episodes were not sent, as {self._info.name} "
                "would treat them as terminated: finish each with end(), truncate() or discard()",
                stacklevel=2,
            )

    def _add_segment(self, segment: JsonObject, is_unfinished: bool) -> None:
        self._buffer.append(segment)
        segment_steps = len(segment["rewards"])
        self.steps += segment_steps
        self._buffered_steps += segment_steps
        if self._scheduler.should_flush(
            len(self._buffer), self._buffered_steps, segment_steps, is_unfinished
        ):
            self.flush()


class Episode:
    """Call `act` or `took`, then `reward`, and finally `end` or `truncate`.

    Several episodes may be open at once. A long episode is sent in segments while it runs.
    These methods run at every step, and are written for speed.
    """

    __slots__ = (
        "_awaits_reward",
        "_durations",
        "_legal_actions",
        "_network_segment",
        "_outcomes",
        "_previous_segments_score",
        "_previous_segments_steps",
        "_recorder",
        "_rewards",
        "_segment_step_limit",
        "_states",
    )

    def __init__(self, recorder: Recorder, segment_step_limit: float) -> None:
        self._recorder: Recorder | None = recorder
        self._segment_step_limit, self._awaits_reward = segment_step_limit, False
        self._previous_segments_steps, self._previous_segments_score = 0, 0.0
        self._begin_segment()

    def _begin_segment(self) -> None:
        self._states: list[Element] = []
        self._outcomes: list[Any] = []  # action, probability, action, probability, ...
        self._rewards: list[float] = []
        self._legal_actions: dict[int, LegalActions] = {}  # by step index
        self._durations: dict[int, float] = {}  # by step index
        self._network_segment: NetworkSegment | None = None  # None until a network has acted

    def __len__(self) -> int:
        return self._previous_segments_steps + len(self._rewards)

    @property
    def score(self) -> float:
        """The sum of the rewards so far, undiscounted."""
        return self._previous_segments_score + sum(self._rewards)

    def act(self, state: Element, legal_actions: Sequence[Element] | None = None) -> Element:
        """Sample an action from the recorder's policy, and record it with its probability."""
        recorder, legal = self._recorder, legal_actions
        if recorder is None or self._awaits_reward:
            self._raise_invalid_call()
        try:
            distribution = recorder._distribution_cache.get((state, legal))
        except TypeError:  # a list or an array: copy it, since the simulator may mutate it
            state, legal = to_hashable(state), None if legal is None else to_hashable_tuple(legal)
            distribution = None
        if distribution is None or len(self._states) >= self._segment_step_limit:
            legal = None if legal is None else to_hashable_tuple(legal)
            distribution = self._get_distribution(recorder, state, legal)
        outcomes, cumulative = distribution
        outcome = outcomes[bisect(cumulative, recorder._random())]
        if legal is not None:
            self._legal_actions[len(self._states)] = tuple(legal)
        self._states.append(state)
        self._outcomes += outcome
        self._awaits_reward = True
        return outcome[0]

    def took(
        self,
        state: Element,
        action: Element,
        probability: float = math.nan,
        legal_actions: Sequence[Element] | None = None,
    ) -> None:
        """Record an externally selected action, with its behavior probability if known."""
        recorder = self._recorder
        if recorder is None or self._awaits_reward:
            self._raise_invalid_call()
        if probability <= 0 or probability > 1:
            raise InvalidInput(f"probability must be above 0 and at most 1, got {probability}")
        has_probability = not math.isnan(probability)
        if recorder._needs_probabilities and not has_probability:
            raise InvalidInput("probability is required: this learner uses importance sampling")
        mdp, state, action = recorder._mdp, to_hashable(state), to_hashable(action)
        legal = None if legal_actions is None else to_hashable_tuple(legal_actions)
        action_index = stepping.check_action(
            mdp, stepping.check_decision(mdp, state, legal), action
        )
        if legal is not None and action_index not in map(mdp.actions.index, legal):
            detail = f"action {format_value(action)} is not in legal_actions {format_value(legal)}"
            raise InvalidInput(detail)
        self._mark_interrupted()
        if len(self._rewards) >= self._segment_step_limit:
            self._cut_segment(recorder, state)
        if legal is not None:
            self._legal_actions[len(self._states)] = legal
        self._states.append(state)
        self._outcomes += action, probability if has_probability else None
        self._awaits_reward = True

    def reward(self, reward: SupportsFloat, duration: SupportsFloat | None = None) -> None:
        """Record the last action's reward, and its duration if that is not 1.

        Repeated calls between two actions accumulate both the reward and the duration.
        """
        recorder, rewards = self._recorder, self._rewards
        if recorder is None:
            self._raise_invalid_call()
        if not self._states:
            raise InvalidInput("reward() was called before any action: call act() or took() first")
        total_reward = float(reward) if self._awaits_reward else rewards[-1] + float(reward)
        low, high = recorder._mdp.reward_range
        if not low <= total_reward <= high:
            raise stepping.make_reward_error(recorder._mdp, total_reward)
        if duration is not None:
            step = len(self._states) - 1
            total_duration = self._durations.get(step, 0.0) + float(duration)
            if not (float(duration) >= 0 and total_duration <= MAX_DURATION):
                raise InvalidInput(f"duration must be from 0 to {MAX_DURATION:g}, got {duration}")
            self._durations[step] = total_duration
        if self._awaits_reward:
            rewards.append(total_reward)
            self._awaits_reward = False
        else:
            rewards[-1] = total_reward

    def end(self) -> None:
        """Finish the episode as terminated: no further reward was possible."""
        self._finish()

    def truncate(self, final_state: Element, *, interrupted: bool = False) -> None:
        """Finish the episode as truncated in `final_state`, for example by a time limit.

        `interrupted` means that it was stopped before the task's own time limit, so that its score
        is not a sample of the policy's. It is still learned from.
        """
        if interrupted:
            self._mark_interrupted()
        self._finish(to_hashable(final_state))

    def discard(self) -> None:
        """Drop the episode, except for segments that were already passed to the recorder."""
        if self._recorder is not None:
            del self._recorder._unfinished_episodes[self]
            self._recorder = None

    def _finish(self, *final_state: Element) -> None:
        recorder = self._recorder
        if recorder is None or self._awaits_reward:
            self._raise_invalid_call()
        if not self._rewards:
            raise InvalidInput("an episode needs at least one action")
        for state in final_state:
            stepping.check_state(recorder._mdp, state)
        self.discard()
        segment = self._build_segment([*self._states, *final_state], len(self._rewards))
        recorder._add_segment(segment, is_unfinished=False)

    def _get_distribution(
        self, recorder: Recorder, state: Element, legal: LegalActions
    ) -> stepping.CategoricalDistribution:
        """Validate the decision, cut the segment if it is complete, and query the sampler."""
        sampler, is_long = recorder._sampler, len(self._rewards) >= self._segment_step_limit
        if not isinstance(sampler, NetworkSampler):
            if is_long:
                stepping.check_decision(recorder._mdp, state, legal)
                self._cut_segment(recorder, state)
            return sampler.get_distribution(state, legal)
        stepping.check_decision(recorder._mdp, state, legal)
        segment = self._network_segment
        if segment and recorder._info.truncation == "bootstrap" and sampler.should_cut(segment):
            self._cut_segment(recorder, state)
        self._network_segment = self._network_segment or sampler.start_segment(
            is_continued=bool(self._previous_segments_steps), has_steps=bool(self._states)
        )
        return sampler.sample_action(self._network_segment, state, legal)

    def _mark_interrupted(self) -> None:
        if self._network_segment:
            self._network_segment.is_sample = False

    def _cut_segment(self, recorder: Recorder, state: Element) -> None:
        segment = self._build_segment([*self._states, state], len(self._rewards))
        self._previous_segments_steps, self._previous_segments_score = len(self), self.score
        self._segment_step_limit = recorder._scheduler.get_segment_steps(
            self._previous_segments_steps
        )
        self._begin_segment()
        recorder._add_segment(segment, is_unfinished=True)

    def _close_unfinished(self) -> JsonObject | None:
        """Close the episode, and return its steps up to the last known state, if any."""
        self.discard()
        self._mark_interrupted()
        step_count = len(self._states) - 1
        return self._build_segment(self._states, step_count) if step_count > 0 else None

    def _build_segment(self, states: list[Element], step_count: int) -> JsonObject:
        """Build a JSON episode of `step_count` steps, truncated if `states` has one more entry."""
        segment: JsonObject = {
            "states": states,
            "actions": self._outcomes[0 : 2 * step_count : 2],
            "rewards": self._rewards[:step_count],
        }
        probabilities = self._outcomes[1 : 2 * step_count : 2]
        if None not in probabilities:  # the API requires a probability for every step, or for none
            segment["behavior_probabilities"] = probabilities
        if self._legal_actions:
            segment["legal_actions"] = list(map(self._legal_actions.get, range(step_count)))
        if self._durations:
            segment["durations"] = [self._durations.get(step, 1) for step in range(step_count)]
        if self._network_segment and (policy_id := self._network_segment.get_policy_id()):
            segment["policy_ids"] = [policy_id] * step_count
        if len(states) > step_count:
            segment["truncated"] = True
        if self._previous_segments_steps:
            segment["continued"] = True
        return segment

    def _raise_invalid_call(self) -> NoReturn:
        if self._recorder is None:
            raise InvalidInput("this episode is finished: start another with recorder.episode()")
        raise InvalidInput("the last action has no reward yet: call reward() after each, even of 0")

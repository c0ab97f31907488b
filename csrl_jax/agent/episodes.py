"""A cohort's episodes: which decisions each has had, and which of their outcomes have come."""

import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np

from csrl_jax.agent.steps import Logged, Observation, StepResult
from csrl_jax.base.errors import InputError
from csrl_jax.selection.randomised import Offer


class Decisions(NamedTuple):
    """N decisions that were made in one call. `hard: bool[N, A]` is the rules' hard mask alone."""

    seen: Observation
    action: np.ndarray
    hard: np.ndarray


class Outcomes(NamedTuple):
    """N outcomes that came in one call. `seen` is blank where the next observation is not `known`."""

    seen: Observation
    reward: np.ndarray
    terminated: np.ndarray
    last: np.ndarray
    known: np.ndarray


class Endings(NamedTuple):
    """N episodes that one call of `end` finished."""

    terminated: np.ndarray


@dataclass(slots=True, eq=False)
class Episode:
    """Decisions and outcomes stay in the batches in which they came, and are held as `(batch, row)`.

    Attributes:
        number: how many episodes started before it.
        arm, offer: what the selector drew for it, and with which probabilities.
        wave: how many episodes started in earlier calls.
        latest: the outcome of its latest decision, once that has come.
        length, terminated: its number of steps, and how it stopped, once its last outcome has come.
        ending: once `end` has finished it, whether as terminated.
        masked: a mask passed by hand has forbidden an action.
        finished_at: how many episodes had started when it finished.
    """

    name: Hashable
    number: int
    arm: int
    offer: Offer
    deployment: int
    decisions: list[tuple[Decisions, int]] = field(default_factory=list)
    actions: list[int] = field(default_factory=list)
    rewards: dict[int, float] = field(default_factory=dict)
    wave: int = 0
    latest: tuple[Outcomes, int] | None = None
    length: int | None = None
    terminated: bool = False
    ending: bool | None = None
    masked: bool = False
    finished_at: int = 0

    @property
    def is_complete(self) -> bool:
        return len(self.rewards) == self.length or self.ending is not None

    @property
    def answered(self) -> int:
        """The number of steps before the first that has no outcome."""
        return next(step for step in itertools.count() if step not in self.rewards)

    def step_to_decide(self, step: int | None) -> int:
        """The step that a call of `act` means. It is an earlier one if the call is a repeat."""
        made = len(self.actions)
        if step is None:
            step = made - 1 if made and made - 1 not in self.rewards else made
        if (step >= made and self.length is not None) or (
            self.ending is not None and step not in self.rewards
        ):
            raise InputError(f"Episode {self.name!r} has ended. Give a new episode a new id.")
        if not 0 <= step <= made:
            raise InputError(
                f"Episode {self.name!r} has had {made} decisions, so its next step cannot be {step}."
            )
        return step

    def check_repeat(self, step: int, obs: Sequence[np.ndarray], mask: np.ndarray) -> None:
        """A decision that is asked for again must have the same observation, and still be legal."""
        if step < len(self.decisions):
            batch, row = self.decisions[step]
            pairs = zip(jax.tree.leaves(batch.seen.obs), obs, strict=True)
            if not all(np.array_equal(x[row], y, equal_nan=True) for x, y in pairs):
                raise InputError(
                    f"Step {step} of episode {self.name!r} was decided at another observation. To go on "
                    f"before its outcome has come, pass step={len(self.actions)}."
                )
        if not mask[self.actions[step]]:
            raise InputError(
                f"Step {step} of episode {self.name!r} was decided, for an action that this mask forbids."
            )

    def step_to_observe(self, step: int | None, reward: float, terminated: bool, last: bool) -> int | None:
        """The step that an outcome belongs to, or None if it has come before."""
        made = len(self.actions)
        step = made - 1 if step is None else step
        if not 0 <= step < made:
            raise InputError(f"Episode {self.name!r} has had {made} decisions, so there is no step {step}.")
        if step in self.rewards:
            final = self.length == step + 1
            if (self.rewards[step], final, final and self.terminated) != (reward, last, terminated):
                raise InputError(f"Step {step} of episode {self.name!r} already has another outcome.")
            return None
        if self.ending is not None:
            raise InputError(f"Episode {self.name!r} was ended without the outcome of step {step}.")
        if last and step < made - 1:
            raise InputError(f"Episode {self.name!r} cannot end at step {step}: it has later decisions.")
        return step

    def can_end(self, terminated: bool) -> bool:
        """Whether `end` has anything to do."""
        if self.ending not in (None, terminated):
            raise InputError(f"Episode {self.name!r} was already ended, with terminated={self.ending}.")
        if terminated and not self.is_complete and self.answered < len(self.actions):
            raise InputError(
                f"Step {self.answered} of episode {self.name!r} has no outcome, so its whole return is not "
                "known. Pass that outcome to `observe`, or end it without `terminated`."
            )
        return not self.is_complete

    def summary(self) -> tuple[Any, ...]:
        """Of a complete episode: its arm, offer, return, length, fallbacks and deployment."""
        size = self.answered
        masks = np.array([batch.seen.masks[row] for batch, row in self.decisions[:size]])
        fallbacks = (~(masks[:, self.arm % (masks.shape[1] - 1)] & masks[:, -1]).any(1)).sum()
        value = sum(reward for step, reward in self.rewards.items() if step < size)
        return (
            np.int32(self.arm),
            self.offer,
            *np.array([value, size, fallbacks, self.deployment], np.float32),
        )

    def transitions(self) -> Logged | None:
        """Those of a complete episode, which it then forgets.

        A step that was cut short with no next observation has no target, so it is left out.
        """
        size = self.answered
        places: list[Any] = self.decisions[: size + 1]
        terminated = size == len(self.actions) and (self.terminated or bool(self.ending))
        if size == len(self.actions) and self.latest and (terminated or self.latest[0].known[self.latest[1]]):
            places.append(self.latest)
        self.forget()
        if not (size := len(places) - 1):
            return None
        rows = [(jax.tree.leaves(batch.seen), row) for batch, row in places]
        leaves = [np.stack([arrays[i][row] for arrays, row in rows]) for i in range(len(rows[0][0]))]
        seen: Any = jax.tree.unflatten(jax.tree.structure(places[0][0].seen), leaves)
        signals = np.zeros((size, 3), np.float32)
        signals[:, 0] = [self.rewards[step] for step in range(size)]
        signals[-1, 1:] = terminated, True
        before, after = (
            jax.tree.map(lambda x, part=part: x[part], seen) for part in (slice(-1), slice(1, None))
        )
        actions = np.array(self.actions[:size], np.int32)
        return Logged(before, np.arange(size, dtype=np.int32), actions, StepResult(after, signals))

    def forget(self) -> None:
        """Keep only what is needed to recognise a repeat."""
        self.decisions, self.latest = [], None


def add(
    started: dict[Hashable, Episode],
    episodes: Sequence[Episode],
    steps: Sequence[int],
    batch: Decisions | Outcomes | Endings,
) -> list[Episode]:
    """Add one call's batch to its episodes. Gives those that it finishes and that have a return."""
    if isinstance(batch, Decisions):
        wave, masked = len(started), (batch.seen.masks[:, -1] != batch.hard).any(1).tolist()
        for row, (episode, action) in enumerate(zip(episodes, batch.action.tolist(), strict=True)):
            if not episode.actions:
                started[episode.name], episode.wave = episode, wave
            episode.decisions.append((batch, row))
            episode.actions.append(action)
            episode.masked |= masked[row]
        return []
    if isinstance(batch, Outcomes):
        for row, (episode, step, reward) in enumerate(
            zip(episodes, steps, batch.reward.tolist(), strict=True)
        ):
            episode.rewards[step] = reward
            if step == len(episode.actions) - 1:
                episode.latest = batch, row
            if batch.last[row]:
                episode.length, episode.terminated = step + 1, bool(batch.terminated[row])
    else:
        for episode, terminated in zip(episodes, batch.terminated.tolist(), strict=True):
            episode.ending = terminated
    finished = [episode for episode in episodes if episode.is_complete]
    for episode in finished:
        episode.finished_at = len(started)
        if 0 not in episode.rewards:
            episode.forget()
    return [episode for episode in finished if 0 in episode.rewards]

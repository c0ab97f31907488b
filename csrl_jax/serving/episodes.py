"""A cohort's episodes: which decisions each has had, and which of their outcomes have come."""

import itertools
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import numpy as np

from csrl_jax.base.errors import InputError
from csrl_jax.serving.live import Slot
from csrl_jax.serving.programs import Observation, Signals


class Decisions(NamedTuple):
    """N decisions that were made in one call. `hard: bool[N, A]` is the rules' hard mask alone."""

    seen: Observation
    rows: np.ndarray
    action: np.ndarray
    hard: np.ndarray


class Outcomes(NamedTuple):
    """N outcomes that came in one call. `seen` is blank where the next observation is not `known`."""

    seen: Observation
    rows: np.ndarray
    reward: np.ndarray
    terminated: np.ndarray
    last: np.ndarray
    known: np.ndarray


class Endings(NamedTuple):
    """N episodes that one call of `end` finished."""

    terminated: np.ndarray


Batch = Decisions | Outcomes | Endings


@dataclass(slots=True, eq=False)
class Transcript:
    """An episode's calls. Decisions and outcomes stay in their batches, and are held as `(batch, row)`.

    Attributes:
        number: how many episodes started before it.
        slot: its place in the run, until it has finished.
        wave: how many episodes started in earlier calls.
        latest: the outcome of its latest decision, once that has come.
        length, terminated: its number of steps, and how it stopped, once its last outcome has come.
        ending: once `end` has finished it, whether as terminated.
        masked: a mask passed by hand has forbidden an action.
    """

    name: Hashable
    number: int
    slot: Slot | None = None
    decisions: list[tuple[Decisions, int]] = field(default_factory=list)
    actions: list[int] = field(default_factory=list)
    rewards: dict[int, float] = field(default_factory=dict)
    wave: int = 0
    latest: tuple[Outcomes, int] | None = None
    length: int | None = None
    terminated: bool = False
    ending: bool | None = None
    masked: bool = False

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

    def moves(self, upcoming: np.ndarray | None = None) -> Iterator[tuple[np.ndarray, np.ndarray, Signals]]:
        """Those that are whole and that its slot has not had, in order. `upcoming` is its next observation.

        A move is whole once its outcome has come, and the episode has gone on or finished. Until then a mask
        may narrow its target, or `end` may make it the last.
        """
        step, is_complete = self.slot.steps if self.slot else -1, self.is_complete
        while step in self.rewards:
            last, stored, terminated = is_complete and step + 1 not in self.rewards, True, False
            if step + 1 < len(self.decisions):
                after = _row(self.decisions[step + 1])
            elif is_complete and self.latest:
                after, terminated = _row(self.latest), self.terminated or bool(self.ending)
                stored = terminated or bool(self.latest[0].known[self.latest[1]])
            elif upcoming is None:
                return
            else:
                after = upcoming
            # The journal keeps no values, and a cohort's selector has no use for `delta`.
            signals = Signals(
                self.actions[step], np.nan, np.nan, self.rewards[step], terminated, last, stored
            )
            yield _row(self.decisions[step]), after, signals
            step += 1

    def forget(self) -> None:
        """Keep only what is needed to recognise a repeat."""
        self.decisions, self.latest, self.slot = [], None, None


def _row(place: tuple[Decisions | Outcomes, int]) -> np.ndarray:
    return place[0].rows[place[1]]


def add(
    started: dict[Hashable, Transcript],
    episodes: Sequence[Transcript],
    steps: Sequence[int],
    batch: Batch,
) -> list[Transcript]:
    """Add one call's batch to its episodes. Gives those that it finishes."""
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
    return [episode for episode in episodes if episode.is_complete]

"""A run whose environment is the world: it calls the algorithm's steps as decisions and outcomes come."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from csrl_jax.base import trees
from csrl_jax.base.control import like
from csrl_jax.base.errors import SweepWarning
from csrl_jax.learners.migrations import with_posterior
from csrl_jax.learners.protocol import Learner
from csrl_jax.loop.simulator import AHEAD
from csrl_jax.loop.state import Episode, Record, Settings, State, Status
from csrl_jax.results.collect import CAUSES
from csrl_jax.rules.rule import Rule, View
from csrl_jax.rules.sets import Restrictions
from csrl_jax.selection.randomised import Estimates
from csrl_jax.serving import ceiling
from csrl_jax.serving.programs import Observation, Programs, Signals

_BATCH_SIZES = (1, 32, 256)
"""Of decisions. Each size is compiled once, and other batches are padded or cut up."""
_BURSTS_AT_ONCE = 256
_TURNOVERS, _FEW, _ASKED = 3, 20, 2
_STORED = ("masked", "decisions", "finished", "frontier", "crowd", "is_stale")
_BY_HAND = Rule(lambda view: jnp.bool(True))
"""Marks a set as having a hard mask. The masks themselves arrive as data."""


@dataclass(slots=True, eq=False)
class Slot:
    """An episode that has not been counted.

    Attributes:
        row: its `Episode`, as of the moves that have been stored.
        learner: its restriction.
        steps: its moves so far, stored or not.
        heard: how many episodes had started when it last had a decision or an outcome.
        has_last: its memory has been given its last transition.
    """

    number: int
    row: np.ndarray
    learner: int
    steps: int = 0
    heard: int = 0
    has_last: bool = False
    is_finished: bool = False


class _Queued(NamedTuple):
    slot: Slot
    step: int
    before: np.ndarray
    after: np.ndarray
    signals: Signals


class Logged(NamedTuple):
    """Whole episodes from a log, a row per move. `step` counts from each episode's start."""

    before: Observation
    after: Observation
    step: np.ndarray
    signals: Signals


class Live:
    """Moves wait in a queue until the learners or the selector need them, which changes no number.

    Attributes:
        masked: masks have been passed by hand.
        decisions, finished: how many have been made, and how many episodes have ended with a return.
        records, numbers: of the episodes that have been counted.
        frontier: the episodes before this one have been counted, or are no longer waited for.
        crowd: the episodes that were open, and waited for, at the last decision.
        is_stale: episodes have ended since the selector's offer or the deployment was last renewed.
        told: the warnings so far.
        manual: deployments are made by `deploy` alone. Updates then wait for it, unless they have a backlog.
    """

    state: State
    _is_new: bool
    """A deployment has been made, and its policies are still to be frozen."""
    _until_update: int
    """The moves to be stored before the learners are owed an update."""

    def __init__(
        self, programs: Programs, settings: Settings, rules: Restrictions, learner: Learner, manual: bool
    ):
        programs.check_memory(settings)
        self.programs, self.rules, self.settings, self._learner = (
            programs,
            rules,
            jax.device_put(settings),
            learner,
        )
        self.masked, self.decisions, self.finished, self.frontier = False, 0, 0, 0
        self.crowd, self.is_stale = 0, False
        self.records, self.numbers, self.told = list[np.ndarray](), list[int](), list[str]()
        self._ceiling = ceiling.Ceiling() if ceiling.applies(learner) else None
        self._plans, self._queue = learner.traits.plans, list[_Queued]()
        self._backlog, self.manual = learner.traits.backlog, manual
        self._take_over(programs.init(self.settings, np.empty(0)), ())

    def renew(self) -> None:
        """Before decisions, let the selector and the budget follow the episodes that have ended meanwhile.

        Outcomes that are reported one by one thus spend no deployment that would never act.
        """
        if self.is_stale:
            self.flush()
            self._count((), renews=True)

    def deploy(self) -> None:
        """Make the next deployment now, from all moves that are whole. The first needs only to be frozen."""
        if not self._is_new:
            self.flush()
            self._count((), renews=_ASKED)
        self.learn()

    @property
    def frozen(self) -> int:
        """The number of the latest deployment whose policies have been frozen, or 0."""
        current = self.state.bandit.deployment
        return int(current.number) - self._is_new if current else 0

    def start(self, first: int, count: int) -> list[Slot]:
        """Draw `count` episodes, numbered from `first`."""
        rows, size, bandit = [], self.programs.size, self.state.bandit
        for done in range(0, count, size):
            numbers = np.array([first + done, min(size, count - done)], np.int32)
            tally, drawn = self.programs.select(self.settings, bandit, numbers)
            bandit = bandit._replace(tally=tally)
            rows.append(np.asarray(drawn)[: numbers[1]])
        self.state = self.state._replace(bandit=bandit)
        return self.hold(self.programs.episodes.unpack(np.concatenate(rows)))

    def hold(self, episodes: Episode) -> list[Slot]:
        """Slots for N stacked episodes, which have been drawn already."""
        columns = episodes.number, episodes.draw.arm % len(self.rules), episodes.steps
        rows = zip(self.programs.episodes.pack(episodes), *(x.tolist() for x in columns), strict=True)
        slots = [Slot(number, row, learner, steps) for row, number, learner, steps in rows]
        self._uncounted.update((slot.number, slot) for slot in slots)
        return slots

    def episodes(self, slots: Sequence[Slot]) -> Episode:
        rows = np.array([slot.row for slot in slots], np.uint32).reshape(
            len(slots), self.programs.episodes.width
        )
        return self.programs.episodes.unpack(rows)

    def share(self, slot: Slot, before: np.ndarray, after: np.ndarray, signals: Signals) -> None:
        """Take in an episode's next move, between two observations' rows."""
        self._queue.append(_Queued(slot, slot.steps, before, after, signals))
        slot.steps, slot.has_last = slot.steps + 1, signals.last and signals.stored
        self._until_update -= signals.stored
        if self._backlog is not None and self._until_update <= -self._backlog:
            self.learn()
        if len(self._queue) == self.programs.size:
            self.flush()

    def learn(self, slots: Sequence[Slot] = (), steps: Sequence[int] = ()) -> bool:
        """Make any updates that are due before these episodes decide at these steps. Says whether it did."""
        starting = [slot.learner for slot, step in zip(slots, steps, strict=True) if not step] * self._plans
        if slots:
            self.crowd = self._open - self._passed
        crowded = bool(slots) and self._open != 1
        wanted = starting or (self._until_update <= 0 and (crowded or not self._plans))
        if not (self._is_new or (wanted and not (self.manual and self._backlog is None))):
            return False
        self.flush()
        self.state, news = self._learned(self.state, starting, crowded)
        (self._until_update, status), self._is_new = np.asarray(news).tolist(), False
        self._note(status)
        return True

    def learned(self, k: int) -> State:
        """The state if restriction k were to start an episode now. Asking changes nothing."""
        self.flush()
        if not (self._plans or self._is_new or self._until_update <= 0):
            return self.state
        return self._learned(jax.tree.map(jnp.copy, self.state), [k], False)[0]

    def decide(self, slots: Sequence[Slot], steps: Sequence[int], observations: np.ndarray) -> np.ndarray:
        """What `Programs.decide` gives. They are the run's next decisions once `decisions` is raised."""
        count, width = len(slots), self.programs.episodes.width
        rows = np.empty((count, width + observations.shape[1] + 2), np.uint32)
        rows[:, :width], rows[:, width:-2], rows[:, -2] = [slot.row for slot in slots], observations, steps
        rows[:, -1] = np.arange(self.decisions, self.decisions + count)
        if count == 1:
            return np.asarray(self.programs.decide(self.settings, self.state.acting, rows))
        size = next((size for size in _BATCH_SIZES if size >= count), _BATCH_SIZES[-1])
        chunks = np.resize(rows, (-(-count // size), size, rows.shape[1]))
        return np.concatenate([self.programs.decide(self.settings, self.state.acting, x) for x in chunks])[
            :count
        ]

    def foresee(self, slot: Slot, step: int, view: View) -> tuple[np.ndarray, np.ndarray, bool]:
        """In one call: a view's row, the next decision if it is made there, and whether it is finite."""
        row = np.concatenate([slot.row, np.array([step, self.decisions % 2**32], np.uint32)])
        words = np.asarray(self.programs.foresee(self.settings, self.state.acting, view, row))
        return words[None, :-4], words[-4:-1].view(np.float32), bool(words[-1])

    def finish(self, slots: Sequence[Slot], started: int, renews: bool = False) -> None:
        """These episodes have had all their moves. Count them once all that started before them have ended.

        An episode is no longer waited for once enough others have `started` to replace all open ones a few
        times over since it was last heard of, or many times over since it began. It then counts as it ends.
        `renews` spares the next `renew` a call.
        """
        self.flush()
        if self._plans and (count := sum(slot.steps > 0 and not slot.has_last for slot in slots)):
            store = self.programs.abandon(self.settings, self.state.store, np.int32(count))
            self.state = self.state._replace(store=store)
        for slot in slots:
            slot.is_finished = True
        self._ended += len(slots)
        self.finished += sum(slot.steps > 0 for slot in slots)
        ready = [slot for slot in slots if slot.number < self.frontier]
        self._passed -= len(ready)
        while self.frontier < started:
            if (oldest := self._uncounted.get(self.frontier)) and oldest.is_finished:
                ready.append(oldest)
            elif oldest and self._is_awaited(oldest, started):
                break
            elif oldest:
                self._passed += 1
            self.frontier += 1
        for slot in ready:
            del self._uncounted[slot.number]
        self._ended -= len(ready)
        self.is_stale = True
        self._count([slot for slot in ready if slot.steps], renews)

    def flush(self) -> None:
        """Store the moves that wait."""
        if not (queue := self._queue):
            return
        places: dict[Slot, int] = {}
        owners = [places.setdefault(move.slot, i) for i, move in enumerate(queue)]
        slots, steps, before, after, signals = zip(*queue, strict=True)
        columns = [slot.row for slot in slots], before, after, np.array(signals, np.float32).view(np.uint32)
        count, answers = self._store(self.state.steps, np.concatenate(columns, axis=1), owners)
        self.state, self._queue = self.state._replace(steps=count), []
        for slot, place in places.items():
            slot.row = answers[place, :-1]
        if self._ceiling and self._plans:
            obs = self.programs.observations.unpack(np.array(before)).obs
            rewards = answers[: len(queue), -1].view(np.float32).tolist()
            actions = [int(x.action) for x in signals]
            self._raise(self._ceiling.add_moves(self._learner, obs, steps, actions, rewards))

    def remember(self, logged: Logged, bursts: int) -> None:
        """Before any episode, store a log and make `bursts` on it, with the randomness of negative steps."""
        programs, period = self.programs, self._learner.traits.train_every
        blank = jax.tree.map(
            lambda x: np.zeros((len(logged.step), *x.shape), x.dtype), programs.episodes.layout
        )
        places = np.arange(len(logged.step)) % programs.size
        signals = np.stack(np.broadcast_arrays(*logged.signals), axis=1).astype(np.float32).view(np.uint32)
        parts = [
            programs.episodes.pack(blank._replace(steps=logged.step, latest=places - 1)),
            *map(programs.observations.pack, logged[:2]),
            signals,
        ]
        for at in range(0, len(places), programs.size):
            rows = np.concatenate([x[at : at + programs.size] for x in parts], axis=1)
            self._store(jnp.int32(0), rows, range(len(rows)))
        for done in range(-bursts, 0, _BURSTS_AT_ONCE):
            counts = jnp.int32(min(done + _BURSTS_AT_ONCE, 0) * period - 1), jnp.int32(done * period)
            state = self.state._replace(steps=counts[0], next_burst=counts[1])
            self.state = jax.block_until_ready(self._learned(state, (), False)[0])
        self.state = self.state._replace(steps=jnp.int32(0), next_burst=jnp.int32(0))

    def seed(self, estimates: Estimates, dropped: np.ndarray) -> None:
        """Before any episode, let the selector start from a screening's estimates."""
        algorithm, old = self.programs.algorithm(self.settings), self.state.bandit
        bandit = old._replace(active=old.active & ~dropped, selector=estimates, recent=estimates.recent())
        bandit = algorithm.prepare(bandit)
        if old.deployment:
            shares = algorithm.selector.scores(bandit.selector, bandit.tally)
            bandit = bandit._replace(deployment=old.deployment._replace(shares=shares, is_new=jnp.bool(True)))
        self._take_over(self.state._replace(bandit=jax.tree.map(jnp.copy, like(bandit, old))), ())

    def stored(self) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        """Named arrays and JSON data."""
        self.flush()
        width = Record.width(len(self.rules), self.settings)
        arrays: dict[str, np.ndarray] = {
            "rows": np.array(self.records, np.float32).reshape(-1, width),
            "numbers": np.array(self.numbers, np.int64),
            **trees.to_arrays(self.state._replace(slots=self.episodes(list(self._uncounted.values())))),
        }
        counts = {name: getattr(self, name) for name in _STORED}
        return arrays, counts | {"warnings": self.told, "ceiling": self._ceiling and vars(self._ceiling)}

    def restore(
        self, arrays: dict[str, np.ndarray], meta: Any, source: object, ended: Sequence[int] = ()
    ) -> list[Slot]:
        """Go on from what was `stored`, where the episodes `ended` were waiting. Gives the uncounted ones."""
        arrays, size = with_posterior(arrays, self.programs.spec), len(arrays.get(".slots.number", ()))
        episodes = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((size, *x.shape), x.dtype), self.programs.episodes.layout
        )
        state = trees.from_arrays(arrays, self.programs.spec._replace(slots=episodes), source)
        vars(self).update({name: meta[name] for name in _STORED})
        self.records, self.numbers, self.told = (
            list(arrays["rows"]),
            arrays["numbers"].tolist(),
            meta["warnings"],
        )
        if self._ceiling:
            self._ceiling = ceiling.Ceiling(**meta["ceiling"] or {})
            self._apply_ceiling()
        return self._take_over(
            jax.device_put(state._replace(slots=None), may_alias=False), ended, state.slots
        )

    def tell(self, note: str) -> None:
        self.told.append(note)
        warnings.warn(note, SweepWarning, stacklevel=9)

    @property
    def _open(self) -> int:
        return len(self._uncounted) - self._ended

    def _is_awaited(self, slot: Slot, started: int) -> bool:
        is_heard = started - slot.heard <= _TURNOVERS * self.crowd + _FEW
        return is_heard and started - slot.number <= AHEAD * self.crowd

    def _take_over(self, state: State, ended: Sequence[int], episodes: Episode | None = None) -> list[Slot]:
        self.state, self._queue, self._uncounted = state, [], dict[int, Slot]()
        slots = [] if episodes is None else self.hold(episodes)
        for number in ended:
            self._uncounted[number].is_finished = True
        self._ended, self._passed = len(ended), sum(slot.number < self.frontier for slot in slots)
        self._until_update, self._status = int(state.next_burst - state.steps), int(state.status)
        self._is_new = bool(state.bandit.deployment and state.bandit.deployment.is_new)
        return slots

    def _trained_rules(self) -> Restrictions:
        """A mask passed by hand may veto a rule's only action, and then its learner has work to do."""
        return (
            replace(self.rules, hard=_BY_HAND)
            if self.masked and self.rules.single_action.any()
            else self.rules
        )

    def _learned(self, state: State, starting: Sequence[int], crowded: bool) -> tuple[State, jax.Array]:
        flags = np.zeros(len(self.rules) + 1, bool)
        flags[list(starting)], flags[-1] = True, crowded
        return self.programs.learn(self.settings, self._trained_rules(), state, flags)

    def _store(
        self, steps: jax.Array, moves: np.ndarray, owners: Sequence[int]
    ) -> tuple[jax.Array, np.ndarray]:
        rows = np.zeros((self.programs.size, moves.shape[1] + 1), np.uint32)
        rows[: len(moves), :-1], rows[: len(moves), -1] = moves, np.add(owners, 1)
        steps, store, answers = self.programs.share(self.settings, steps, self.state.store, rows)
        self.state = self.state._replace(store=store)
        return steps, np.array(answers)

    def _count(self, slots: Sequence[Slot], renews: int) -> None:
        if not (slots or renews):
            return
        size, self.is_stale = self.programs.size, not renews
        for at in range(0, max(len(slots), 1), size):
            rows, chunk = np.zeros((size, self.programs.episodes.width), np.uint32), slots[at : at + size]
            rows[: len(chunk)] = [slot.row for slot in chunk] or rows[:0]
            numbers = np.array(
                [len(chunk), renews * (at + size >= len(slots)), self.finished, self.decisions]
            ).astype(np.int32)
            bandit, status, records = self.programs.count(
                self.settings, self._trained_rules(), self.state, numbers, rows
            )
            self.state, records = (
                self.state._replace(bandit=bandit, status=status),
                np.array(records)[: len(chunk)],
            )
            self.records += list(records.copy())
            self.numbers += [slot.number for slot in chunk]
            if self._ceiling and not self._plans:
                record = Record.from_rows(records, len(self.rules))
                self._raise(self._ceiling.add_returns(self._learner, record.shaped_return, record.length))
        self._is_new = bool(bandit.deployment and bandit.deployment.is_new)
        self._note(int(status))

    def _note(self, status: int) -> None:
        if status != self._status:
            self._status = status
            self.tell(f"After {self.finished} episodes, {CAUSES[Status(status)]}. Actions stay legal.")

    def _raise(self, note: str | None) -> None:
        if note:
            self._apply_ceiling()
            self.tell(note)

    def _apply_ceiling(self) -> None:
        """The bounds are traced, so nothing is compiled again."""
        learner = self._ceiling.raised(self._learner) if self._ceiling else self._learner
        self.settings = self.settings._replace(learner=jax.tree.map(jnp.float32, learner))

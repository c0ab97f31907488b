"""`Cohort`: the method `auto` for many episodes at once, whose outcomes may come late."""

import contextlib
import itertools
import os
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, Self

import jax
import numpy as np
import pandas as pd
from gymnax.environments.spaces import Discrete

from csrl_jax.base.errors import InputError, check_choice, check_count
from csrl_jax.base.inputs import as_path
from csrl_jax.deployment import Budget
from csrl_jax.learners.protocol import Learner
from csrl_jax.logs.log import read_log
from csrl_jax.loop.fingerprint import flat
from csrl_jax.policy.greedy import Policy
from csrl_jax.results import output, tables
from csrl_jax.results.result import Result
from csrl_jax.rules.rule import View
from csrl_jax.rules.sets import Restrictions
from csrl_jax.screening.screening import Screening
from csrl_jax.serving import batches, checkpoint, handover, history, vector
from csrl_jax.serving.core import Core, guarded
from csrl_jax.serving.deployments import Deployments
from csrl_jax.serving.episodes import Batch, Decisions, Endings, Outcomes, Transcript, add
from csrl_jax.serving.journal import Journal
from csrl_jax.serving.live import Slot
from csrl_jax.serving.programs import Observation
from csrl_jax.serving.reader import NOT_FINITE
from csrl_jax.serving.warm_start import WarmStart, check_learner

_CHECKPOINT_SECONDS = 30.0
"""Of learning. A restart repeats at most about this much of it."""
_OPTIONS = ("gamma", "learner", "budget", "probability_range", "journal", "seed", "name")
_UNPROVEN = (
    "holds decisions under a tighter hard mask than these rules have. If the rules have lost or loosened "
    "theirs, restore it. If you passed those masks to `act`, pass one with this call too, even one that "
    "allows everything. That is asked only once."
)


class Cohort(Core):
    """The method `"auto"` for a live system that serves many people at once, each in an episode with an id.

    It learns from each decision once its outcome has come and its episode has gone on or finished, and it
    decides as `sweep(parallel=N)` does. Input that has names is matched by them. A call that raises
    `InputError` changes nothing. Any thread may call.

    Args:
        observations: a Gymnasium space, or an example: an array, or dicts and tuples of arrays.
        actions: a `Discrete` space, a count, or a list of labels. `act` gives indices into the list.
        rules: from `restrictions`; by default only `U`. They may read only the observation.
        gamma: the discount; by default 0.99.
        learner: in place of `AutoDQN`, such as a planner.
        budget: a limit on deployments, counted in finished episodes; or `Budget(manual=True)`, for `deploy`.
        probability_range: bounds on the probability of each legal action, at every decision with a choice.
        journal: a SQLite file for every decision and outcome. If it exists, the cohort goes on from it.
        columns: the names of the observation's entries. `log.columns` also brings words and missing values.
    """

    _many = True

    def __init__(
        self,
        observations: Any,
        actions: Any,
        rules: Restrictions | None = None,
        *,
        gamma: float | None = None,
        learner: Learner | None = None,
        budget: Budget | None = None,
        journal: str | os.PathLike[str] | None = None,
        columns: Sequence[str] | None = None,
        seed: int = 0,
        name: str = "Cohort",
        probability_range: tuple[float, float] | None = None,
        _warm_start: WarmStart | None = None,
    ):
        given: dict[str, Any] = {"learner": learner, "budget": budget, "gamma": gamma, "columns": columns}
        super().__init__(
            observations,
            actions,
            rules,
            method="auto",
            seed=seed,
            name=name,
            probability_range=probability_range,
            _warm_start=_warm_start,
            **given,
        )
        if others := self._rules.reads - {"obs"}:
            raise InputError(
                f"A cohort's rules may read only the observation, not {' or '.join(sorted(others))}."
            )
        self._started, self._unsaved_seconds = dict[Hashable, Transcript](), 0.0
        self._journal = None
        if journal is not None:
            rows = self._live.programs.observations
            self._journal = Journal(as_path(journal), self._schema, self._fingerprint, rows)
        with self._all_or_closed():
            self._deployments = Deployments(self._live, self._journal)
            self._begin(_warm_start)

    @classmethod
    def warm_start(cls, screening: Screening, **options: Any) -> "Cohort":
        """A cohort that starts from a screened log, with its rules, columns and actions.

        It follows the policies that are shown to help, or else current practice, and leaves them where the
        log and the live outcomes together say so. `options` are `gamma`, `budget`, `probability_range`,
        `journal`, `seed`, `name`, and `learner`, which must be an `AutoDQN`.
        """
        if not isinstance(screening, Screening):
            raise InputError(
                f"A warm start takes what `screen(log, rules)` gives, not a {type(screening).__name__}."
            )
        for option in options:
            check_choice("option of a warm start", option, _OPTIONS)
        if options.get("learner") is not None:
            check_learner(options["learner"])
        return cls._after(screening, **options, _warm_start=WarmStart(screening))

    @classmethod
    def _after(cls, screening: Screening, **options: Any) -> "Cohort":
        log = screening.log
        observations = Discrete(log.states) if log.states else np.zeros_like(log.obs[0])
        return cls(observations, log.actions, screening.restrictions, columns=log.columns, **options)

    @property
    @guarded
    def open_episodes(self) -> dict[Hashable, list[int]]:
        """By id, each episode that is not finished, with its steps whose outcomes have not come."""
        return {
            name: [step for step in range(len(episode.actions)) if step not in episode.rewards]
            for name, episode in self._started.items()
            if not episode.is_complete
        }

    @guarded
    def act(self, obs: Any, *, episode: Any, step: Any = None, mask: Any = None) -> Any:
        """Choose an action for one episode, or an array of them for a list of episodes.

        An id that is new starts an episode. Asking again for a decision that was made gives the same action.

        Args:
            obs: the raw observation, or one for each episode.
            episode: an id, which is text or a whole number, or a list of different ids.
            step: counted from 0. Pass it to go on before the last outcome has come.
            mask: `bool[A]`, a hard mask for this decision, or one for each episode.
        """
        call = batches.read(self._reader, self._limits, episode, step, obs, mask)
        if call.obs is None:
            raise InputError("`act` needs an observation, not None.")
        self._limits.check_states(call.obs)
        fresh = itertools.count(len(self._started))
        episodes = [self._started.get(name) or Transcript(name, next(fresh)) for name in call.ids.names]
        steps = [each.step_to_decide(step) for each, step in zip(episodes, call.steps, strict=True)]
        count = next(fresh)
        for extreme in {min(steps), max(steps)}:
            self._limits.check(episodes=count, step=extreme)
        new = np.array([step == len(each.actions) for each, step in zip(episodes, steps, strict=True)])
        for i in np.flatnonzero(~new):
            episodes[i].check_repeat(steps[i], [leaf[i] for leaf in jax.tree.leaves(call.obs)], call.hard[i])
        if new.any():
            if self._journal and self._journal.unproven and not call.has_mask:
                raise InputError(f"{self._journal.path} {_UNPROVEN}")
            deciding = [each for each, is_new in zip(episodes, new.tolist(), strict=True) if is_new]
            self._decide(deciding, *jax.tree.map(lambda x: x[new], (call.obs, call.hard)))
        actions = np.array([each.actions[step] for each, step in zip(episodes, steps, strict=True)])
        return actions + self._first_action if call.ids.is_batch else int(actions[0]) + self._first_action

    @guarded
    def observe(
        self,
        obs: Any,
        reward: Any,
        terminated: Any = False,
        truncated: Any = False,
        *,
        episode: Any,
        step: Any = None,
        mask: Any = None,
    ) -> None:
        """Take in what one decision led to, or one for each of a list of episodes. A repeat counts once.

        Args:
            obs: the true next observation. It may be None unless `truncated`, since the next `act` gives it.
            reward, terminated, truncated: as Gymnasium's `step` gives them.
            episode: an id, or a list of different ids.
            step: the decision's; by default the episode's latest. Pass it for late or repeated outcomes.
            mask: the hard mask at `obs`, which matters if the episode is cut short there.
        """
        call = batches.read(self._reader, self._limits, episode, step, obs, mask)
        episodes = self._find(call.ids.names)
        outcomes = self._outcomes(call, episodes, reward, terminated, truncated)
        given = zip(
            episodes,
            call.steps,
            outcomes.reward.tolist(),
            outcomes.terminated.tolist(),
            outcomes.last.tolist(),
            strict=True,
        )
        found = [each.step_to_observe(*what) for each, *what in given]
        if new := [i for i, step in enumerate(found) if step is not None]:
            steps: Any = [found[i] for i in new]
            added = [episodes[i] for i in new], steps, jax.tree.map(lambda x: x[new], outcomes)
            if self._journal:
                self._journal.add_outcomes(*added)
            self._take_in(*added)

    @guarded
    def end(self, episode: Any, *, terminated: Any = False) -> None:
        """Finish one episode, or a list of them, of which no more will be heard. A repeat counts once.

        It is truncated at its first decision that has no outcome, or else after its last. An episode that
        has finished stays as it is.

        Args:
            episode: an id, or a list of different ids.
            terminated: its last outcome was the end of the task, so nothing more could have been earned.
        """
        ids = batches.Ids.read(episode)
        episodes, final = self._find(ids.names), ids.column("terminated", terminated, bool)
        if new := [i for i, each in enumerate(episodes) if each.can_end(bool(final[i]))]:
            ending, batch = [episodes[i] for i in new], Endings(final[new])
            if self._journal:
                self._journal.add_endings(ending, batch)
            self._take_in(ending, (), batch)

    @guarded
    def deploy(self) -> int:
        """Under `Budget(manual=True)`, learn from the outcomes so far, and let the new policies act.

        Gives the deployment's number, once it is in the journal. A repeat with nothing new counts once.
        """
        live, budget = self._live, self._parts.budget
        if not (budget and budget.manual):
            raise InputError("`deploy` needs a cohort that was made with budget=Budget(manual=True).")
        if self._deployments.is_current():
            return live.frozen
        if live.frozen == budget.deployments:
            raise InputError(f"All {budget.deployments} deployments of the budget have been made.")
        if self._journal:
            self._journal.check()
        with self._learning():
            live.deploy()
            self._deployments.keep()
        self._save()
        return live.frozen

    @guarded
    def history(self) -> tables.Table:
        """A row per deployment: its time, the decisions and episodes before it, and each rule's share."""
        shares = [f"share of {name}" for name in self._rules.names]
        rows = [
            each._asdict()
            | dict(zip(shares, each.shares, strict=True))
            | {"time": pd.to_datetime(each.time, unit="s", utc=True)}
            for each in self._deployments.made.values()
        ]
        return tables.table(rows, ["deployment"], ["time", "decisions", "episodes", *shares])

    @guarded
    def deployed(self, deployment: int, restriction: str | None = None) -> Policy:
        """A greedy policy as that deployment froze it; by default of the rule with the largest share."""
        state = self._deployments.state(deployment)
        shares = self._deployments.made[deployment].shares
        return self._policy(
            state, state.acting, int(np.argmax(shares)) if restriction is None else self._index(restriction)
        )

    @guarded
    def report(self, path: str | os.PathLike[str], *, outcome: str = "total reward") -> None:
        """Write one HTML page that hands the study over to a domain expert. It needs a journal.

        `outcome` says what an episode's return measures.
        """
        if not self._journal:
            raise InputError("The report is made from the journal. Without one, use `result().report(path)`.")
        self._journal.database.check_open()
        result = None
        with contextlib.suppress(InputError):  # no episode has finished
            result = self.result()
        self._live.flush()
        study = handover.Study(
            self._name,
            self._live,
            self._reader,
            self._deployments,
            self._parts,
            bool(self._identity["log"]),
            result,
        )
        output.write(path, handover.render(study, read_log(self._journal.path), outcome).encode())

    @guarded
    def result(self) -> Result:
        """The episodes in the order in which they started, as a sweep with one method and one seed.

        Short episodes finish first, so it holds only those that started before the oldest open one.
        """
        oldest = next((each for each in self._started.values() if not each.is_complete), None)
        live, before = self._live, oldest.wave if oldest else len(self._started)
        rows = history.in_starting_order(live.records, live.numbers, before)
        why = (
            oldest
            and f"episode {oldest.name!r} is open, and short episodes finish first. If it is over, `end` it"
        )
        if not len(rows):
            raise InputError(
                f"There is no result yet: {why if live.finished else 'no episode has finished'}."
            )
        left = live.finished - len(rows)
        return self._result(rows, *[f"{left:,} later episodes are left out, since {why}."] * bool(left))

    def play(self, envs: Any, episodes: int, *, seed: int | None = None) -> None:
        """Play `episodes` episodes in a Gymnasium vector environment, which is first reset with `seed`."""
        check_count("episodes", episodes)
        fresh = (
            name for i in itertools.count(len(self._started)) if (name := f"vector-{i}") not in self._started
        )
        vector.play(self, envs, episodes, fresh, seed)

    @guarded
    def _legal(self, obs: Any, size: int) -> np.ndarray:
        """At each of `size` observations, the first action that the hard mask allows."""
        masks = self._reader.respond(View(self._reader.column("obs", obs, size)))[0]
        return masks[:, -1].argmax(1) + self._first_action

    def close(self) -> None:
        """Write a checkpoint and release the journal. A `with` block does this at its end."""
        if self._journal and self._journal.database.is_open:
            self._close(self._journal)

    @guarded
    def _close(self, journal: Journal) -> None:
        with contextlib.closing(journal.database):
            if self._unsaved_seconds:
                self._save()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextlib.contextmanager
    def _all_or_closed(self) -> Iterator[None]:
        """After an interruption, the cohort is behind its journal, and must not add to it or be saved."""
        try:
            yield
        except BaseException:
            self._unsaved_seconds = 0.0
            self.close()
            raise

    def _find(self, names: Sequence[Hashable]) -> list[Transcript]:
        if unknown := [name for name in names if name not in self._started]:
            raise InputError(f"There is no episode {unknown[0]!r}: `act` has never been called with that id.")
        return [self._started[name] for name in names]

    def _decide(self, episodes: list[Transcript], obs: Any, hard: np.ndarray) -> None:
        live, (masks, finite) = self._live, self._reader.respond(View(obs))
        seen = Observation(obs, masks).under(hard)
        batches.refuse(episodes, ~finite, f"The observation {NOT_FINITE}")
        batches.refuse(episodes, ~seen.masks[:, -1].any(1), "The hard mask allows no action, or read a NaN")
        if self._journal:
            self._journal.check()
        rows, started = live.programs.observations.pack(seen), [each for each in episodes if not each.actions]
        with self._learning():
            slots, steps = self._get_ready(
                episodes, seen, rows, lambda numbers: live.start(numbers[0], len(numbers))
            )
            self._deployments.keep()
            answers = live.decide(slots, steps, rows)
            decisions = Decisions(seen, rows, answers[:, 0].astype(np.int32), masks[:, -1])
            if self._journal:
                drawn = live.episodes([slot for slot, step in zip(slots, steps, strict=True) if not step])
                rules = [self._rules.names[slot.learner] for slot in slots]
                notes = answers[:, -1].tolist(), rules, [self.deployments] * len(slots)
                try:
                    self._journal.add_decisions(started, drawn, episodes, decisions, notes)
                except InputError as error:
                    raise InputError(f"{error} The cohort is now closed: make it again to go on.") from None
        self._take_in(episodes, (), decisions)

    def _get_ready(
        self,
        episodes: Sequence[Transcript],
        seen: Observation,
        rows: np.ndarray,
        draw: Callable[[list[int]], list[Slot]],
    ) -> tuple[list[Slot], list[int]]:
        """Do all that comes before these episodes' next decisions. Gives their slots and steps."""
        live, new = self._live, [each for each in episodes if not each.slot]
        live.masked |= not seen.masks[:, -1].all()
        for episode, row in zip(episodes, rows, strict=True):
            if episode.slot:
                for move in episode.moves(row):
                    live.share(episode.slot, *move)
        live.renew()
        for episode, slot in zip(new, draw([each.number for each in new]) if new else (), strict=True):
            episode.slot = slot
        slots, steps = [each.slot for each in episodes if each.slot], [len(each.actions) for each in episodes]
        live.learn(slots, steps)
        return slots, steps

    def _outcomes(
        self, call: batches.Call, episodes: Sequence[Transcript], reward: Any, terminated: Any, truncated: Any
    ) -> Outcomes:
        ids, size = call.ids, len(episodes)
        reward = ids.column("reward", reward, np.float32)
        ended, cut = ids.column("terminated", terminated, bool), ids.column("truncated", truncated, bool)
        batches.refuse(episodes, ~np.isfinite(reward), "The reward is not finite")
        needed, known = cut & ~ended, np.zeros(size, bool)
        owes_mask = np.array([each.masked and not call.has_mask for each in episodes])
        batches.refuse(
            episodes,
            needed & (call.obs is None),
            "A truncated episode needs its last observation. Without one, call `end`",
        )
        batches.refuse(
            episodes,
            needed & owes_mask,
            "`act` was given a mask, so a truncated episode needs its last one too. Pass it as `mask`",
        )
        blank = jax.tree.map(lambda x: np.zeros((size, *x.shape), x.dtype), self._schema.spec)
        seen = Observation(blank, np.ones((size, len(self._rules) + 1, self._schema.num_actions), bool))
        if call.obs is not None and not ended.all():
            masks, finite = self._reader.respond(View(call.obs))
            self._limits.check_states(call.obs, ~needed)
            batches.refuse(episodes, needed & ~finite, f"The observation {NOT_FINITE}")
            # Any other is kept in case the episode is ended there.
            usable = finite & ~self._limits.outside(call.obs) & ~np.isnan(flat(call.obs)).all(1)
            known = needed | (usable & ~ended & ~owes_mask)
            given = Observation(call.obs, masks).under(call.hard)
            for whole, part in zip(*map(jax.tree.leaves, (seen, given)), strict=True):
                whole[known] = part[known]
        return Outcomes(seen, self._live.programs.observations.pack(seen), reward, ended, ended | cut, known)

    @contextlib.contextmanager
    def _learning(self) -> Iterator[None]:
        began = time.perf_counter()
        with self._all_or_closed():
            yield
        self._unsaved_seconds += time.perf_counter() - began

    def _take_in(self, episodes: Sequence[Transcript], steps: Sequence[int], batch: Batch) -> None:
        """Add what a call has journalled."""
        with self._learning():
            self._add(episodes, steps, batch)
        if self._unsaved_seconds > _CHECKPOINT_SECONDS:
            self._save()

    def _add(self, episodes: Sequence[Transcript], steps: Sequence[int], batch: Batch) -> None:
        """Share the moves that are now whole, and count the episodes that are now finished."""
        live, finished, waits = self._live, add(self._started, episodes, steps, batch), False
        slots = [(episode, episode.slot) for episode in episodes if episode.slot]
        for _, slot in slots:
            slot.heard = len(self._started)
        if isinstance(batch, Decisions):
            live.decisions += len(episodes)
            return
        for episode, slot in slots:
            for move in episode.moves():
                live.share(slot, *move)
            waits |= slot.steps in episode.rewards
        if finished:
            live.finish([each.slot for each in finished if each.slot], len(self._started))
        for episode in finished:
            episode.forget()
        if not waits:  # or else the next `act` learns from them all together
            live.learn()

    def _save(self) -> None:
        if self._journal:
            checkpoint.save(self._live, self._journal)
        self._unsaved_seconds = 0.0

    def _begin(self, start: WarmStart | None) -> None:
        """Start afresh or from the checkpoint, and then go through the rest of the journal."""
        journal, live = self._journal, self._live
        calls = journal.calls() if journal else iter(())
        call = checkpoint.restore(live, journal, calls, self._started) if journal else None
        if call is None and start:
            self._warm_up(start)
            self._unsaved_seconds = _CHECKPOINT_SECONDS
        call = call or 0
        self._deployments.keep(call)
        for episodes, steps, batch in calls:
            with self._learning():
                self._deployments.catch_up(call)
                if journal and isinstance(batch, Decisions):
                    self._get_ready(episodes, batch.seen, batch.rows, lambda x: live.hold(journal.drawn(x)))
                    self._deployments.keep(call)
                self._add(episodes, steps, batch)
            call += 1
        self._deployments.catch_up(call)

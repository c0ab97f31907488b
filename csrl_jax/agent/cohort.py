"""`Cohort`: the method `auto` for many episodes at once, whose outcomes may come late."""

import contextlib
import itertools
import os
import time
from collections.abc import Hashable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from gymnax.environments.spaces import Discrete

from csrl_jax.agent import batches, ceiling, history, vector
from csrl_jax.agent.cohort_steps import CohortSteps
from csrl_jax.agent.core import Core, guarded
from csrl_jax.agent.database import make_private
from csrl_jax.agent.episodes import Decisions, Endings, Episode, Outcomes, add
from csrl_jax.agent.journal import Journal
from csrl_jax.agent.reader import NOT_FINITE
from csrl_jax.agent.steps import Observation
from csrl_jax.agent.warm_start import WarmStart, check_learner
from csrl_jax.base import files, trees
from csrl_jax.base.errors import InputError, check_choice, check_count
from csrl_jax.base.inputs import as_path
from csrl_jax.deployment import Budget
from csrl_jax.learners.protocol import Learner
from csrl_jax.loop import migrations
from csrl_jax.loop.fingerprint import flat
from csrl_jax.loop.state import Status
from csrl_jax.results.collect import CAUSES
from csrl_jax.results.result import Result
from csrl_jax.rules.rule import View
from csrl_jax.rules.sets import Restrictions
from csrl_jax.screening.screening import Screening

CHECKPOINT_VERSION = 2
_CHECKPOINT_SECONDS = 30.0
"""Of learning. A restart repeats at most about this much of it."""
_UNPROVEN = (
    "holds decisions under a tighter hard mask than these rules have. If the rules have lost or loosened "
    "theirs, restore it. If you passed those masks to `act`, pass one with this call too, even one that "
    "allows everything. That is asked only once."
)


class Cohort(Core):
    """The method `"auto"` for a live system that serves many people at once, each in an episode with an id.

    An episode is learned from, and counts for the selector and the budget, once all of its outcomes have
    come. Input that has names is matched by them. A call that raises `InputError` changes nothing. Any
    thread may call.

    Args:
        observations: a Gymnasium space, or an example: an array, or dicts and tuples of arrays.
        actions: a `Discrete` space, a count, or a list of labels. `act` gives indices into the list.
        rules: from `restrictions`; by default only `U`. They may read only the observation.
        gamma: the discount; by default 0.99.
        learner: in place of `AutoDQN`, such as a planner.
        budget: a limit on deployments, counted in finished episodes.
        journal: a SQLite file for every decision and outcome. If it exists, the cohort goes on from it.
        columns: the names of the observation's entries. `log.columns` also brings words and missing values.
    """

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
            _warm_start=_warm_start,
            **given,
        )
        if others := self._rules.reads - {"obs"}:
            raise InputError(
                f"A cohort's rules may read only the observation, not {' or '.join(sorted(others))}."
            )
        self._programs, self._started = CohortSteps(self._steps, self._reader), dict[Hashable, Episode]()
        self._counted: list[Episode] = []  # those of `_rows`, in the order in which they finished
        self._unsaved_seconds = 0.0
        self._journal = (
            None if journal is None else Journal(as_path(journal), self._schema, self._fingerprint)
        )
        with self._all_or_closed():
            self._begin(_warm_start)

    @classmethod
    def warm_start(cls, screening: Screening, **options: Any) -> "Cohort":
        """A cohort that starts from a screened log, with its rules, columns and actions.

        It follows the policies that are shown to help, or else current practice, and may stray only for as
        long as its returns keep up. The log keeps a quarter or more of every batch. `options` are `gamma`,
        `budget`, `journal`, `seed`, `name`, and `learner`, which must be an `AutoDQN`.
        """
        if not isinstance(screening, Screening):
            raise InputError(
                f"A warm start takes what `screen(log, rules)` gives, not a {type(screening).__name__}."
            )
        for option in options:
            check_choice(
                "option of a warm start", option, ("gamma", "learner", "budget", "journal", "seed", "name")
            )
        if options.get("learner") is not None:
            check_learner(options["learner"])
        log = screening.log
        observations = Discrete(log.states) if log.states else np.zeros_like(log.obs[0])
        options |= {"columns": log.columns, "_warm_start": WarmStart(screening)}
        return cls(observations, log.actions, screening.restrictions, **options)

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
        episodes, started = self._find_or_draw(call.ids.names)
        steps = [each.step_to_decide(step) for each, step in zip(episodes, call.steps, strict=True)]
        self._limits.check(episodes=len(self._started) + len(started), step=max(steps))
        new = np.array([step == len(each.actions) for each, step in zip(episodes, steps, strict=True)])
        for i in np.flatnonzero(~new):
            episodes[i].check_repeat(steps[i], [leaf[i] for leaf in jax.tree.leaves(call.obs)], call.hard[i])
        if new.any():
            if self._journal and self._journal.unproven and not call.has_mask:
                raise InputError(f"{self._journal.path} {_UNPROVEN}")
            deciding = [each for each, is_new in zip(episodes, new.tolist(), strict=True) if is_new]
            self._decide(started, deciding, *jax.tree.map(lambda x: x[new], (call.obs, call.hard)))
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
    def result(self) -> Result:
        """The episodes in the order in which they started, as a sweep with one method and one seed.

        Short episodes finish first, so it holds only those that started before the oldest open one.
        """
        oldest = next((each for each in self._started.values() if not each.is_complete), None)
        rows = history.in_starting_order(
            self._rows, self._counted, oldest.wave if oldest else len(self._started)
        )
        why = (
            oldest
            and f"episode {oldest.name!r} is open, and short episodes finish first. If it is over, `end` it"
        )
        if not len(rows):
            raise InputError(f"There is no result yet: {why if self._rows else 'no episode has finished'}.")
        left = len(self._rows) - len(rows)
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

    def __enter__(self) -> "Cohort":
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

    def _find(self, names: Sequence[Hashable]) -> list[Episode]:
        if unknown := [name for name in names if name not in self._started]:
            raise InputError(f"There is no episode {unknown[0]!r}: `act` has never been called with that id.")
        return [self._started[name] for name in names]

    def _find_or_draw(self, names: Sequence[Hashable]) -> tuple[list[Episode], list[Episode]]:
        """The episodes with these ids, and those of them that are new. Nothing is kept yet."""
        first, new = len(self._started), [name for name in names if name not in self._started]
        drawn = {}
        if new:
            offer, deployment = jax.device_get(self._learning.bandit.selector.offer), self.deployments or 0
            chances = offer.probabilities.astype(float)
            arms = np.random.default_rng([self._seed, first]).choice(
                len(chances), len(new), p=chances / chances.sum()
            )
            for number, (name, arm) in enumerate(zip(new, arms.tolist(), strict=True), first):
                drawn[name] = Episode(name, number, arm, offer, deployment)
        return [drawn.get(name) or self._started[name] for name in names], list(drawn.values())

    def _decide(self, started: list[Episode], episodes: list[Episode], obs: Any, hard: np.ndarray) -> None:
        size = len(self._rules)
        arms = np.array([each.arm for each in episodes], np.int32)
        guides = np.array([each.offer.guide if each.arm == size else -1 for each in episodes], np.int32)
        bonus = np.array([each.offer.bonus[each.arm] for each in episodes], np.float32)
        places = np.array(
            [[each.number for each in episodes], [len(each.actions) for each in episodes]], np.int32
        ).T
        rows = obs, hard, guides, bonus, places
        masks, finite, actions, chances = self._programs.decide(
            self._settings, self._learning.acting, arms % size, rows
        )
        decisions = Decisions(Observation(obs, masks).under(hard), actions, masks[:, -1])
        batches.refuse(episodes, ~finite, f"The observation {NOT_FINITE}")
        batches.refuse(
            episodes, ~decisions.seen.masks[:, -1].any(1), "The hard mask allows no action, or read a NaN"
        )
        if self._journal:
            notes = (
                chances.tolist(),
                [self._rules.names[k] for k in arms % size],
                [self.deployments] * len(arms),
            )
            self._journal.add_decisions(started, episodes, decisions, notes)
        self._take_in(episodes, (), decisions)

    def _outcomes(
        self, call: batches.Call, episodes: Sequence[Episode], reward: Any, terminated: Any, truncated: Any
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
        return Outcomes(seen, reward, ended, ended | cut, known)

    def _take_in(self, episodes: Sequence[Episode], steps: Sequence[int], batch: Any) -> None:
        """Add what a call has journalled, and learn from the episodes that it finishes."""
        with self._all_or_closed():
            self._finish(self._add(episodes, steps, batch))
        if self._unsaved_seconds > _CHECKPOINT_SECONDS:
            self._save()

    def _add(self, episodes: Sequence[Episode], steps: Sequence[int], batch: Any) -> list[Episode]:
        """Gives the episodes that are now finished and have a return."""
        finished = add(self._started, episodes, steps, batch)
        self._counted += finished
        return finished

    def _finish(self, episodes: Sequence[Episode]) -> None:
        """Learn from episodes that are complete, and count their returns."""
        if not episodes:
            return
        began, traits, before = time.perf_counter(), self._settings.learner.traits, self._progress.steps
        summaries = [each.summary() for each in episodes]
        logs = [log for each in episodes if (log := each.transitions())]
        by_hand = any(not log.observation.masks[:, -1].all() for log in logs)
        self._advance(
            steps=before + sum(len(log.action) for log in logs), masked=self._progress.masked or by_hand
        )
        if logs:
            logged = jax.tree.map(lambda *parts: np.concatenate(parts), *logs)
            self._remember(logged)
            self._watch(ceiling.steps_of(logged))
        if not traits.plans:
            done = before // traits.train_every
            self._learn(done, self._progress.steps // traits.train_every - done)
        learning, deployments, steps = (
            self._learning,
            self.deployments,
            np.int32(self._progress.steps % 2**31),
        )
        bandit, information = (
            learning.bandit,
            self._steps.information(self._settings, self._stepping.store, steps),
        )
        for summary in summaries:
            given = learning.learners.reports, information, summary
            bandit, row = self._programs.credit(self._settings, self._trained_rules, bandit, *given)
            self._rows.append(np.array(row))
        self._learning = learning._replace(bandit=bandit)
        if deployments is None or deployments != self.deployments:
            self._deploy()
        if not learning.status and not np.isfinite(jax.device_get(self._learning.learners.reports[:2])).all():
            self._learning = self._learning._replace(status=np.int32(Status.DIVERGED))
            self._tell(f"By episode {self.episodes}, {CAUSES[Status.DIVERGED]}. Actions stay legal.")
        self._unsaved_seconds += time.perf_counter() - began

    def _deploy(self) -> None:
        """Let what has been learned so far act."""
        learning = self._learning
        if self._settings.learner.traits.plans:
            learners = self._programs.plan(
                self._settings, learning.bandit, learning.learners, self._stepping.store
            )
            learning = learning._replace(learners=learners)
        self._learning = learning.deployed()

    def _save(self) -> None:
        """The checkpoint only spares a restart the learning. The journal holds everything."""
        if self._journal:
            path = Path(f"{self._journal.path}.npz")
            state = trees.to_arrays({"stepping": self._stepping, "learning": self._learning})
            arrays = {"rows": np.array(self._rows, np.float32), **state}
            meta = {
                "progress": self._progress._asdict(),
                "warnings": self._told,
                "journal": self._journal.token,
                "ceiling": self._ceiling and vars(self._ceiling),
            }
            try:
                files.save_arrays(path, "cohort", CHECKPOINT_VERSION, arrays, meta, private=True)
            except OSError as error:
                self._tell(
                    f"Cannot write {path}: {error.strerror}. Nothing is lost, but a restart will be slower."
                )
        self._unsaved_seconds = 0.0

    def _restore(self, journal: Journal) -> bool:
        """Go on from the checkpoint, if there is a whole one that is this journal's and not ahead of it."""
        if not (path := Path(f"{journal.path}.npz")).exists():
            return False
        make_private(path)
        try:
            arrays, meta = files.load_arrays(path, "cohort", CHECKPOINT_VERSION)
        except files.DamagedFile:
            return False
        if meta["journal"] != journal.token or len(arrays["rows"]) > journal.counted():
            path.unlink()  # the journal might later catch up with it, by other episodes
            return False
        like = {"stepping": self._stepping, "learning": self._learning}
        found = trees.from_arrays(migrations.agent(arrays, like), like, path)
        self._stepping, self._learning = jax.device_put(
            (found["stepping"], found["learning"]), may_alias=False
        )
        self._rows, self._told = list(arrays["rows"]), meta["warnings"]
        self._advance(**meta["progress"])
        self._set_ceiling(meta.get("ceiling"))
        return True

    def _begin(self, start: WarmStart | None) -> None:
        """Start afresh or from the checkpoint, and then go through the journal."""
        if not (self._journal and self._restore(self._journal)):
            if start:
                self._warm_up(start)
            self._deploy()
            self._unsaved_seconds = _CHECKPOINT_SECONDS * bool(start)
        if self._journal is None:
            return
        episodes, learned = self._journal.episodes(), self.episodes
        for numbers, steps, batch in self._journal.calls():
            skipped = max(0, learned - len(self._counted))
            finished = self._add([episodes[number] for number in numbers], steps, batch)
            for each in finished[:skipped]:
                each.forget()
            self._finish(finished[skipped:])

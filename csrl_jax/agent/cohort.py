"""`Cohort`: the method `auto` for many episodes at once, whose outcomes may come late."""

import os
import threading
import time
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from gymnax.environments.spaces import Discrete

from csrl_jax.agent import batches, vector
from csrl_jax.agent.cohort_steps import CohortSteps, deployed
from csrl_jax.agent.core import FORMAT_VERSION, Core
from csrl_jax.agent.episodes import Decisions, Episode, Outcomes
from csrl_jax.agent.journal import Journal
from csrl_jax.agent.reader import NOT_FINITE
from csrl_jax.agent.steps import Observation
from csrl_jax.agent.warm_start import WarmStart
from csrl_jax.base import files, trees
from csrl_jax.base.errors import InputError, check_count
from csrl_jax.base.inputs import as_path
from csrl_jax.deployment import Budget
from csrl_jax.learners.auto.learner import AutoDQN
from csrl_jax.learners.protocol import Learner
from csrl_jax.logs.log import as_labels
from csrl_jax.loop.state import Status
from csrl_jax.results.collect import CAUSES
from csrl_jax.rules.rule import View
from csrl_jax.rules.sets import Restrictions
from csrl_jax.screening.screening import Screening

_CHECKPOINT_SECONDS = 30.0
"""Of learning. A restart repeats at most about this much of it."""


class Cohort(Core):
    """The method `"auto"` for a live system that serves many people at once, each in an episode with an id.

    An episode is learned from, and counts for the selector, the verdicts and the budget, once all of its
    outcomes have come. A call that raises `InputError` changes nothing. Any thread may call.

    Args:
        observations: a Gymnasium space, or an example: an array, or dicts and tuples of arrays.
        actions: a `Discrete` space, a count, or a list of labels. `act` gives indices into the list.
        rules: from `restrictions`; by default only `U`. They may read only the observation.
        gamma: the discount; by default 0.99.
        learner: in place of `AutoDQN`, such as a planner.
        budget: a limit on deployments, counted in finished episodes.
        journal: a SQLite file for every decision and outcome. If it exists, the cohort goes on from it.
        columns: the names of the observation's entries in the journal.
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
        labels = as_labels(actions) if isinstance(actions, list | tuple) else None
        given: dict[str, Any] = {
            "learner": learner,
            "budget": budget,
            "seed": seed,
            "name": name,
            "gamma": gamma,
        }
        super().__init__(observations, len(labels) if labels else actions, rules, method="auto", **given)
        if others := self._rules.reads - {"obs"}:
            raise InputError(
                f"A cohort's rules may read only the observation, not {' or '.join(sorted(others))}."
            )
        self._labels = labels or range(self._first_action, self._first_action + self._shapes.num_actions)
        self._programs, self._seed = CohortSteps(self._steps, self._reader), seed
        self._lock, self._started = threading.RLock(), dict[Hashable, Episode]()
        self._journal: Journal | None = None
        self._unsaved_seconds = 0.0
        if journal is not None:
            columns = batches.column_names(self._reader, columns)
            identity = self._identity | {"labels": list(map(str, self._labels)), "columns": columns}
            identity["log"] = _warm_start and _warm_start.digest
            self._journal = Journal(as_path(journal), identity, self._blank(), columns)
        try:
            self._begin(_warm_start)
        except BaseException:
            self._unsaved_seconds = 0.0
            self.close()
            raise

    @classmethod
    def warm_start(cls, screening: Screening, *, gamma: float = 0.99, **options: Any) -> "Cohort":
        """A cohort that starts from a screened log, with its rules, columns and actions.

        The screening's estimates seed the selector, and the log keeps a quarter or more of every batch.
        Each learner starts from its restriction's safe policy, and may stray from it only for as long
        as its returns keep up. `options` are `budget`, `journal`, `seed` and `name`.
        """
        if not isinstance(screening, Screening):
            raise InputError(
                f"A warm start takes what `screen(log, rules)` gives, not a {type(screening).__name__}."
            )
        start, log = WarmStart(screening), screening.log
        observations = Discrete(log.states) if log.states else log.obs[0]
        given: dict[str, Any] = {
            "learner": start.learner(AutoDQN(gamma)),
            "columns": log.columns,
            "_warm_start": start,
        }
        return cls(observations, log.actions, screening.restrictions, **given, **options)

    @property
    def open_episodes(self) -> dict[Hashable, list[int]]:
        """By id, each episode that is not finished, with its steps whose outcomes have not come."""
        with self._lock:
            return {
                name: [step for step in range(len(episode.actions)) if step not in episode.rewards]
                for name, episode in self._started.items()
                if not episode.is_complete
            }

    def act(self, obs: Any, *, episode: Any, step: Any = None, mask: Any = None) -> Any:
        """Choose an action for one episode, or an array of them for a list of episodes.

        An id that is new starts an episode. Asking again for a decision that was made gives the same action.

        Args:
            obs: the raw observation, or one for each episode.
            episode: an id, which is text or a whole number, or a list of different ids.
            step: counted from 0. Pass it to go on before the last outcome has come.
            mask: `bool[A]`, a hard mask for this decision, or one for each episode.
        """
        with self._lock:
            call = batches.read(self._reader, self._limits, episode, step, obs, mask)
            if call.obs is None:
                raise InputError("`act` needs an observation, not None.")
            self._limits.check_states(call.obs)
            episodes, started = self._find_or_draw(call.names)
            steps = [each.step_to_decide(step) for each, step in zip(episodes, call.steps, strict=True)]
            self._limits.check(episodes=len(self._started) + len(started), step=max(steps))
            new = np.array([step == len(each.actions) for each, step in zip(episodes, steps, strict=True)])
            for i in np.flatnonzero(~new):
                episodes[i].check_repeat(steps[i], [leaf[i] for leaf in jax.tree.leaves(call.obs)])
            if new.any():
                deciding = [each for each, is_new in zip(episodes, new.tolist(), strict=True) if is_new]
                self._decide(started, deciding, *jax.tree.map(lambda x: x[new], (call.obs, call.hard)))
            actions = np.array([each.actions[step] for each, step in zip(episodes, steps, strict=True)])
            return actions + self._first_action if call.is_batch else int(actions[0]) + self._first_action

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
            mask: the hard mask at `obs`, which matters if `truncated`.
        """
        with self._lock:
            call = batches.read(self._reader, self._limits, episode, step, obs, mask)
            if unknown := [name for name in call.names if name not in self._started]:
                raise InputError(
                    f"There is no episode {unknown[0]!r}: `act` has never been called with that id."
                )
            episodes, outcomes = (
                [self._started[name] for name in call.names],
                self._outcomes(call, reward, terminated, truncated),
            )
            given = zip(episodes, call.steps, outcomes.reward.tolist(), outcomes.last.tolist(), strict=True)
            found = [each.step_to_observe(*what) for each, *what in given]
            if new := [i for i, step in enumerate(found) if step is not None]:
                steps: Any = [found[i] for i in new]
                added = [episodes[i] for i in new], steps, jax.tree.map(lambda x: x[new], outcomes)
                if self._journal:
                    self._journal.add_outcomes(*added)
                self._finish(_add_outcomes(*added))
                if self._unsaved_seconds > _CHECKPOINT_SECONDS:
                    self._save()

    def play(self, envs: Any, episodes: int, *, seed: int | None = None) -> None:
        """Play `episodes` episodes in a Gymnasium vector environment, which is first reset with `seed`."""
        check_count("episodes", episodes)
        vector.play(self, envs, episodes, len(self._started), seed)

    def close(self) -> None:
        """Write a checkpoint and release the journal. A `with` block does this at its end."""
        with self._lock:
            if self._journal:
                if self._unsaved_seconds:
                    self._save()
                self._journal.close()

    def __enter__(self) -> "Cohort":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _blank(self) -> Observation:
        masks = np.ones((len(self._rules) + 1, self._shapes.num_actions), bool)
        return Observation(jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), self._reader.spec.obs), masks)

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
        batches.refuse(episodes, ~finite, f"The observation {NOT_FINITE}")
        batches.refuse(
            episodes, ~np.any(masks[:, -1], axis=1), "The hard mask allows no action, or read a NaN"
        )
        decisions = Decisions(Observation(obs, masks), actions)
        if self._journal:
            labels, rules = (
                [self._labels[a] for a in actions.tolist()],
                [self._rules.names[k] for k in arms % size],
            )
            notes = labels, chances.tolist(), rules, [self.deployments] * len(episodes)
            self._journal.add_decisions(started, episodes, decisions, notes)
        self._started.update((each.name, each) for each in started)
        _add_decisions(episodes, decisions)

    def _outcomes(self, call: batches.Call, reward: Any, terminated: Any, truncated: Any) -> Outcomes:
        size = len(call.names)
        reward = call.column("reward", reward, np.float32)
        ended, cut = call.column("terminated", terminated, bool), call.column("truncated", truncated, bool)
        batches.refuse(call.names, ~np.isfinite(reward), "The reward is not finite")
        seen = jax.tree.map(lambda x: np.repeat(x[None], size, axis=0), self._blank())
        if (needed := cut & ~ended).any():
            batches.refuse(
                call.names, needed & (call.obs is None), "A truncated episode needs its last observation"
            )
            obs = jax.tree.map(lambda x: x[needed], call.obs)
            self._limits.check_states(obs)
            masks, finite, _ = self._reader.respond(View(obs))
            batches.refuse(
                [call.names[i] for i in np.flatnonzero(needed)], ~finite, f"The observation {NOT_FINITE}"
            )
            for whole, part in zip(
                *map(jax.tree.leaves, (seen, Observation(obs, masks).under(call.hard[needed]))), strict=True
            ):
                whole[needed] = part
        return Outcomes(seen, reward, ended, ended | cut)

    def _finish(self, episodes: Sequence[Episode]) -> None:
        """Learn from episodes that are complete, and count their returns."""
        if not episodes:
            return
        began, logs, traits = (
            time.perf_counter(),
            [each.transitions() for each in episodes],
            self._settings.learner.traits,
        )
        by_hand = any(not log.observation.masks[:, -1].all() for log in logs)
        before = self._progress.steps
        self._advance(
            steps=before + sum(len(log.action) for log in logs), masked=self._progress.masked or by_hand
        )
        self._remember(jax.tree.map(lambda *parts: np.concatenate(parts), *logs))
        if not traits.plans:
            done = before // traits.train_every
            self._learn(done, self._progress.steps // traits.train_every - done)
        learning, deployments = self._learning, self.deployments
        bandit, information = (
            learning.bandit,
            self._steps.information(
                self._settings, self._stepping.store, np.int32(self._progress.steps % 2**31)
            ),
        )
        for each, log in zip(episodes, logs, strict=True):
            masks = log.observation.masks
            fallbacks = (~(masks[:, each.arm % len(self._rules)] & masks[:, -1]).any(1)).sum()
            numbers = np.array(
                [sum(each.rewards.values()), len(masks), fallbacks, each.deployment], np.float32
            )
            given = learning.learners.reports, information, (np.int32(each.arm), each.offer, *numbers)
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
        self._learning = deployed(learning)

    @property
    def _checkpoint(self) -> Path | None:
        return Path(f"{self._journal.path}.npz") if self._journal else None

    def _save(self) -> None:
        """The checkpoint only spares a restart the learning. The journal holds everything."""
        if path := self._checkpoint:
            state = trees.to_arrays({"stepping": self._stepping, "learning": self._learning})
            meta = {
                "progress": self._progress._asdict(),
                "warnings": self._told,
                "journal": self._journal and self._journal.token,
            }
            try:
                files.save_arrays(
                    path, "cohort", FORMAT_VERSION, {"rows": np.array(self._rows, np.float32), **state}, meta
                )
            except OSError as error:
                self._tell(
                    f"Cannot write {path}: {error.strerror}. Nothing is lost, but a restart will be slower."
                )
        self._unsaved_seconds = 0.0

    def _restore(self) -> bool:
        """Go on from the checkpoint, if there is a whole one that is this journal's and not ahead of it."""
        if self._journal is None or not (path := self._checkpoint) or not path.exists():
            return False
        try:
            arrays, meta = files.load_arrays(path, "cohort", FORMAT_VERSION)
        except files.DamagedFile:
            return False
        if meta["journal"] != self._journal.token or len(arrays["rows"]) > self._journal.finished():
            return False
        found = trees.from_arrays(arrays, {"stepping": self._stepping, "learning": self._learning}, path)
        self._stepping, self._learning = jax.device_put(
            (found["stepping"], found["learning"]), may_alias=False
        )
        self._rows, self._told = list(arrays["rows"]), meta["warnings"]
        self._advance(**meta["progress"])
        return True

    def _begin(self, start: WarmStart | None) -> None:
        """Start afresh or from the checkpoint, and then go through the journal."""
        if not self._restore():
            if start:
                self._remember(start.transitions(self._reader))
                self._train_on_log(start.bursts(self._settings.learner))
                self._learning = self._learning._replace(
                    bandit=self._programs.seeded(self._settings, self._learning.bandit, start)
                )
            self._deploy()
            self._unsaved_seconds = _CHECKPOINT_SECONDS * bool(start)
        if self._journal is None:
            return
        episodes, skipped, checked = self._journal.episodes(), self.episodes, 0
        self._started = {each.name: each for each in episodes}
        for numbers, steps, batch in self._journal.calls():
            mine = [episodes[number] for number in numbers]
            if isinstance(batch, Decisions):
                if checked < 256:
                    checked += len(mine) + 15
                    batches.check_rules_unchanged(self._reader, batch.seen, self._journal.path)
                _add_decisions(mine, batch)
                continue
            complete = _add_outcomes(mine, steps, batch)
            for each in complete[:skipped]:
                each.decisions, each.end = [], None
            self._finish(complete[skipped:])
            skipped = max(0, skipped - len(complete))


def _add_decisions(episodes: Sequence[Episode], batch: Decisions) -> None:
    for row, (episode, action) in enumerate(zip(episodes, batch.action.tolist(), strict=True)):
        episode.decisions.append((batch, row))
        episode.actions.append(action)


def _add_outcomes(episodes: Sequence[Episode], steps: Sequence[int], batch: Outcomes) -> list[Episode]:
    """Gives the episodes that are now complete."""
    for row, (episode, step, reward) in enumerate(zip(episodes, steps, batch.reward.tolist(), strict=True)):
        episode.rewards[step] = reward
        if batch.last[row]:
            episode.end, episode.length = (batch, row), step + 1
    return [episode for episode in episodes if episode.is_complete]

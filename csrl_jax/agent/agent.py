"""`Agent`: the loop of `sweep`, with the caller in the environment's place."""

import math
import os
import warnings
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from csrl_jax.agent import logs
from csrl_jax.agent.core import FORMAT_VERSION, Core, Progress
from csrl_jax.agent.probes import Probes, is_probe
from csrl_jax.agent.reader import count_rows
from csrl_jax.agent.steps import Observation, StepResult
from csrl_jax.base import files, trees
from csrl_jax.base.errors import InputError, SweepWarning, check_count
from csrl_jax.base.inputs import as_array, as_path
from csrl_jax.loop import migrations
from csrl_jax.loop.state import Record, Status
from csrl_jax.results.collect import CAUSES
from csrl_jax.rules import check
from csrl_jax.rules.rule import View
from csrl_jax.rules.sets import Restrictions


class Pending(NamedTuple):
    """An outcome that is not stored yet, because the next `act` may narrow its hard `mask: bool[A]`."""

    result: StepResult
    mask: np.ndarray


class Agent(Core):
    """CSRL for a Gymnasium environment or a live system. Call `act` and `observe` in turn.

    A call that raises `InputError` changes nothing. Settings that `sweep` also has mean the same.

    Args:
        observations: a Gymnasium space, or an example: an array, or dicts and tuples of arrays.
        actions: a `Discrete` space, or a count. Entry i of a mask stands for action `start + i`.
        rules: from `restrictions`; by default only `U`.
        scale_observation: by default, deep learners see the discrete parts of a space one-hot.
        method: `"auto"`, `"csrl"`, `"ssbas"` or `"unconstrained"`. By default `"auto"`, or `"csrl"` if you
            give a `learner`, `selector` or `elimination`.
        example_state: an example of the `state` that rules made by `from_state` read.
    """

    def _start(self) -> None:
        self._pending: Pending | None = None
        self._find_actor()

    @property
    def restriction(self) -> str:
        """The name of the restriction that acts in this episode, or in the next if none is under way."""
        return self._rules.names[int(self._learning.bandit.chosen)]

    @property
    def awaits_outcome(self) -> bool:
        """Whether the next call must be `observe`."""
        return self._progress.awaiting

    def act(self, obs: Any, info: Any = None, *, state: Any = None, mask: Any = None) -> int:
        """Choose an action, exploring inside the episode's restriction.

        Args:
            obs: the raw observation.
            info, state: for rules that read them. Within an episode, those given to `observe`
                still hold if the observation is the same.
            mask: `bool[A]`, a hard mask for this decision. The last transition's target obeys it too.
        """
        if self._progress.awaiting:
            raise InputError("`act` was called twice. First pass the last action's outcome to `observe`.")
        self._limits.check(episodes=self.episodes + self._progress.logged + 1, step=self._progress.length)
        pending, given = self._pending, self._limits.read_mask(mask)
        if pending is not None:
            given &= pending.mask
        observation = self._observation(obs, state, info).under(given)
        if not observation.masks[-1].any():
            advice = " If that ends the episode, call `truncate` with this mask." if pending else ""
            raise InputError(f"The hard mask allows no action at this observation, or read a NaN.{advice}")

        result = pending and pending.result._replace(observation=pending.result.observation.under(given))
        masked = mask is not None or not given.all()
        self._advance(awaiting=True, owes_mask=masked, masked=self._progress.masked or masked)
        steps, length = self._progress[:2]
        if self._steps.is_update_time(self._settings, steps=steps, length=length):
            if result is not None:
                self._turn(result, None)
            self._learn(steps, 1)
            result = None
        if length == 0 and self._learning.copies is not None:
            self._freeze()
        self._turn(result, observation)
        return int(self._stepping.choice.action) + self._first_action

    def observe(
        self,
        obs: Any,
        reward: Any,
        terminated: Any = False,
        truncated: Any = False,
        info: Any = None,
        *,
        state: Any = None,
        mask: Any = None,
    ) -> None:
        """Take in what the last action led to, in the order of Gymnasium's `step`.

        Args:
            obs: the true next observation, never that of a reset.
            terminated: the task has ended, so nothing more can be earned.
            truncated: the episode was cut short, so its last state still has a value.
            info, state: for rules that read them.
            mask: the hard mask at `obs`. It may wait for the next `act`, unless `truncated`.
        """
        if not self._progress.awaiting:
            raise InputError("`observe` takes the outcome of an action. Call `act` first.")
        value = as_array("reward", reward, (), np.float32)
        if not math.isfinite(value) or (self._shaped and not math.isfinite(self._shaped(value))):
            raise InputError(f"The reward must be finite, before and after `shape_reward`, not {reward!r}.")
        ended = bool(as_array("terminated", terminated, (), bool))
        last = bool(as_array("truncated", truncated, (), bool)) or ended
        given, view = self._limits.read_mask(mask), self._reader.view(obs, state, info)
        self._check_has_info(view)
        self._limits.check_states(view.obs, ended)
        masks = self._reader.masks(view, ended)
        if not last and not (masks[-1] & given).any():
            raise InputError(
                "The hard mask allows no action at this observation, so the episode must end. "
                "It also allows none if a NaN would let an action through."
            )
        if last and not ended:
            self._check_last_mask(mask)

        if not ended or is_probe(view):
            self._probes.offer(view, value)
        self._pending = Pending(
            StepResult(Observation(view.obs, masks), np.array([value, ended, last], np.float32)), given
        )
        before = self._progress
        self._advance(
            steps=before.steps + 1,
            length=before.length + 1,
            awaiting=False,
            masked=before.masked or mask is not None,
            owes_mask=before.owes_mask and mask is None,
        )
        if last:
            self._conclude(self._pending)

    def truncate(self, *, mask: Any = None) -> None:
        """End the episode at the last observation, as if `observe` had been told `truncated`."""
        if self._progress.awaiting:
            raise InputError("An action awaits its outcome. Pass that to `observe`, with `truncated=True`.")
        if self._pending is not None:
            given = self._limits.read_mask(mask) & self._pending.mask
            self._check_last_mask(mask)
            result = self._pending.result
            self._conclude(
                Pending(result._replace(signals=np.append(result.signals[:2], np.float32(1))), given)
            )

    def check_rules(
        self, observations: Any, *, info: Any = None, state: Any = None, mask: Any = None
    ) -> list[check.Finding]:
        """Report likely mistakes in the rules, and infer their order, or verify a declared one.

        Each argument has one entry per sampled state: a list, or arrays with a leading axis.
        """
        if not (size := count_rows(observations)):
            raise InputError(
                "`observations` must be a list of observations, or arrays with one row for each."
            )
        columns = {"obs": observations, "info": info, "state": state, "mask": mask}
        observed = self._reader.read_rows(size, columns).observed
        self._rules, findings = self._examine(observed, np.full(size, -1))
        self._told += map(str, findings)
        return findings

    def learn_from(self, log: Any, *, updates: int = 0) -> dict[str, int]:
        """Store logged transitions, between episodes. They also serve `check_rules`, which warns.

        Args:
            log: a data frame or a dict of columns: `obs`, `action`, `reward`, `next_obs`,
                `terminated`, and optionally `truncated`, `step`, and `mask`, `info` and `state`,
                each with its `next_` twin.
            updates: gradient updates for each deep learner to make now, rounded up to whole bursts.

        Returns:
            The number of transitions that each restriction received: those that it allows, among the
            last `replay_size` for a deep learner.
        """
        if self._progress.awaiting or self._pending is not None:
            raise InputError("A log can be added only between episodes. Finish this one, or `truncate` it.")
        check_count("updates", updates, 0)
        logged, shared, owner, examples = logs.read_log(self._reader, log, self._first_action)
        self._limits.check_masks("mask" in log)
        episodes = self._progress.logged + int((logged.step == 0).sum())
        for step in (0, logged.step.max()):
            self._limits.check(episodes=self.episodes + episodes, step=step)
        self._limits.check_states(logged.observation.obs)
        self._limits.check_states(logged.result.observation.obs, logged.result.signals[:, 1] > 0)
        self._rules, findings = self._examine(logged.observation, owner)

        self._advance(logged=episodes, masked=self._progress.masked or "mask" in log)
        ready = self._remember(logged)
        for example in examples:
            self._probes.offer(*example)
        notes = [str(finding) for finding in findings]
        if illegal := int((~logged.observation.masks[np.arange(len(owner)), -1, logged.action]).sum()):
            notes.append(f"{illegal:,} logged actions break the hard mask. No learner received them.")
        traits = self._settings.learner.traits
        if (lost := len(shared) - (traits.replay_size or len(shared))) > 0:
            notes.append(
                f"The replay keeps {traits.replay_size:,} transitions, so the log's first {lost:,} were "
                "lost. Raise learner.replay_size to keep them."
            )
            shared = shared[lost:]
        if updates and not traits.plans:
            idle = ~ready & ~self._trained_rules.single_action
            if names := [self._rules.names[k] for k in np.flatnonzero(idle)]:
                notes.append(f"{names} allow fewer transitions than learner.warmup, and were not updated.")
            self._train_on_log(math.ceil(updates / traits.updates))
        for note in notes:
            self._tell(note)
        return dict(zip(self._rules.names, shared.sum(0).tolist(), strict=True))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write everything to one `.npz` file, atomically, at any point of an episode."""
        probes, about_probes = self._probes.stored(self._reader)
        arrays = trees.to_arrays(
            {"stepping": self._stepping, "learning": self._learning, "pending": self._pending}
        )
        meta = {
            "identity": self._identity,
            "progress": self._progress._asdict(),
            "pending": self._pending is not None,
            "order": None if self._rules.order is None else sorted(self._rules.order),
            "warnings": self._told,
            "first_state": self._first_state,
            "probes": about_probes,
        }
        rows = np.array(self._rows, np.float32)
        files.save_arrays(
            as_path(path), "saved agent", FORMAT_VERSION, {"rows": rows, **arrays, **probes}, meta
        )

    def load(self, path: str | os.PathLike[str]) -> None:
        """Go on from a saved agent, which must have had the same settings and rules as this one."""
        arrays, meta = files.load_arrays(as_path(path), "saved agent", FORMAT_VERSION)

        def refuse(found: list[str]) -> None:
            if found:
                raise InputError(f"{path} holds another agent: {'; '.join(found[:3])}. Nothing was changed.")

        refuse(migrations.differences(meta["identity"], self._identity))
        if arrays["rows"].shape[1:] not in ((), (Record.width(len(self._rules), self._settings),)):
            refuse(["its records have another shape"])
        probes = Probes.restore(self._reader, arrays, meta["probes"], path)
        refuse(list(probes.differences(self._reader, arrays)))
        masks = np.empty((len(self._rules) + 1, self._shapes.num_actions), bool)
        pending = Pending(
            StepResult(Observation(self._reader.spec.obs, masks), np.empty(3, np.float32)), masks[0]
        )
        like = {
            "stepping": self._stepping,
            "learning": self._learning,
            "pending": pending if meta["pending"] else None,
        }
        found = trees.from_arrays(migrations.agent(arrays), like, path)

        if (first_state := meta.get("first_state", 0)) != self._first_state:
            self._build(self._settings.learner, first_state)  # format 1 counted every table's rows from 0
            warnings.warn(
                f"{path} holds a planner whose tables start at state 0, so it may merge states. It goes on "
                "as it was. A new agent tells them apart.",
                SweepWarning,
                stacklevel=2,
            )
        self._stepping, self._learning = jax.device_put(
            (found["stepping"], found["learning"]), may_alias=False
        )
        self._pending, self._probes = found["pending"], probes
        self._rows, self._told = list(arrays["rows"]), meta["warnings"]
        order = None if meta["order"] is None else frozenset(map(tuple, meta["order"]))
        self._rules, self._progress = replace(self._rules, order=order), Progress(**meta["progress"])
        self._find_actor()

    def _observation(self, obs: Any, state: Any, info: Any) -> Observation:
        reads, earlier = self._reader.reads, self._pending and self._pending.result.observation
        news = ("state" in reads and state is not None) or ("info" in reads and info is not None)
        if earlier and not news and self._reader.is_same(obs, earlier.obs):
            return earlier
        view = self._reader.view(obs, state, info)
        self._limits.check_states(view.obs)
        if earlier:
            self._check_has_info(view)
        return Observation(view.obs, self._reader.masks(view))

    def _check_has_info(self, view: View) -> None:
        if view.info is None and "info" in self._reader.reads:
            raise InputError("A rule reads `info`: pass it. `at_reset` serves only an episode's first step.")

    def _check_last_mask(self, mask: Any) -> None:
        if mask is None and self._progress.owes_mask:
            raise InputError(
                "`act` was given a mask, and the value of a truncated episode's last state depends on "
                "the mask there. Pass it as `mask`."
            )

    def _examine(self, observed: Observation, owner: np.ndarray) -> tuple[Restrictions, list[check.Finding]]:
        samples = check.Samples(observed.obs, owner, observed.masks[:, :-1], observed.masks[:, -1])
        rules, findings = check.examine(self._reader.rules, samples)
        if self._rules.order is not None and rules.order is not None:
            rules = replace(rules, order=rules.order & self._rules.order)  # it must hold on all samples
        return rules, findings

    def _find_actor(self) -> None:
        self._actor = self._steps.actor(self._settings, self._learning.acting, self._learning.bandit)

    def _freeze(self) -> None:
        _, bandit, learners, copies = self._learning
        copies = self._steps.freeze(self._settings, bandit, learners, copies)
        self._learning = self._learning._replace(copies=copies)
        self._find_actor()

    def _turn(self, result: StepResult | None, observation: Observation | None) -> None:
        self._stepping = self._steps.turn(self._settings, self._actor, self._stepping, result, observation)
        self._pending = None

    def _learn(self, first: int, count: int) -> None:
        actor = super()._learn(first, count)
        if self._learning.copies is None:
            self._actor = actor

    def _conclude(self, pending: Pending) -> None:
        self._turn(pending.result._replace(observation=pending.result.observation.under(pending.mask)), None)
        stepping, before = self._stepping, self._learning
        world, status, bandit, row = self._steps.conclude(
            self._settings, self._trained_rules, self._actor, stepping, before
        )
        self._stepping, self._learning = (
            stepping._replace(world=world),
            before._replace(status=status, bandit=bandit),
        )
        self._rows.append(np.array(row))
        self._advance(length=0, owes_mask=False)
        self._find_actor()
        if int(status) != int(before.status):
            self._tell(f"In episode {self.episodes}, {CAUSES[Status(int(status))]}. Actions stay legal.")

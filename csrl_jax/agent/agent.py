"""`Agent`: the loop of `sweep`, with the caller in the environment's place."""

import copy
import math
import os
import warnings
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from csrl_jax.agent import warm_start
from csrl_jax.agent.ceiling import Step
from csrl_jax.agent.core import Core, Progress, guarded
from csrl_jax.agent.probes import Probes, is_probe
from csrl_jax.agent.reader import count_rows
from csrl_jax.agent.schema import Schema
from csrl_jax.agent.steps import Observation, StepResult
from csrl_jax.base import files, trees
from csrl_jax.base.errors import InputError, SweepWarning
from csrl_jax.base.inputs import as_array, as_path
from csrl_jax.logs.log import Log
from csrl_jax.loop import migrations
from csrl_jax.loop.fingerprint import refusal
from csrl_jax.loop.state import Record, Status
from csrl_jax.results.collect import CAUSES
from csrl_jax.rules import check
from csrl_jax.rules.rule import View
from csrl_jax.screening.screening import Screening

FORMAT_VERSION = 3


class Pending(NamedTuple):
    """An outcome that is not stored yet, because the next `act` may narrow its hard `mask: bool[A]`."""

    result: StepResult
    mask: np.ndarray


class Agent(Core):
    """CSRL for a Gymnasium environment or a live system. Call `act` and `observe` in turn.

    A call that raises `InputError` changes nothing. Settings that `sweep` also has mean the same.
    Input that has names is matched by them.

    Args:
        observations: a Gymnasium space, or an example: an array, or dicts and tuples of arrays.
        actions: a `Discrete` space, a count, or a list of labels. Entry i of a mask stands for action
            `start + i`, and `act` gives an index into a list.
        rules: from `restrictions`; by default only `U`.
        scale_observation: by default, deep learners see the discrete parts of a space one-hot.
        method: `"auto"`, `"csrl"`, `"ssbas"` or `"unconstrained"`. By default `"auto"`, or `"csrl"` if you
            give a `learner`, `selector` or `elimination`.
        example_state: an example of the `state` that rules made by `from_state` read.
        columns: the names of the observation's entries. `log.columns` also brings words and missing values.
    """

    def _start(self) -> None:
        self._pending: Pending | None = None
        self._find_actor()

    @property
    @guarded
    def restriction(self) -> str:
        """The name of the restriction that acts in this episode, or in the next if none is under way."""
        return self._rules.names[int(self._learning.bandit.chosen)]

    @property
    @guarded
    def awaits_outcome(self) -> bool:
        """Whether the next call must be `observe`."""
        return self._progress.awaiting

    @guarded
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
        pending, given = self._pending, self._read_mask(mask)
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

    @guarded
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
        shaped = float(self._shaped(value) if self._shaped else value)
        if not (math.isfinite(value) and math.isfinite(shaped)):
            raise InputError(f"The reward must be finite, before and after `shape_reward`, not {reward!r}.")
        ended = bool(as_array("terminated", terminated, (), bool))
        last = bool(as_array("truncated", truncated, (), bool)) or ended
        given, view = self._read_mask(mask), self._reader.view(obs, state, info)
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
        taken = self._ceiling and jax.device_get((self._stepping.world.obs, self._stepping.choice.action))
        self._advance(
            steps=before.steps + 1,
            length=before.length + 1,
            awaiting=False,
            masked=before.masked or mask is not None,
            owes_mask=before.owes_mask and mask is None,
        )
        if last:
            self._conclude(self._pending)
        if taken:
            self._watch([Step(taken[0], before.length, int(taken[1]), shaped, last)])

    @guarded
    def truncate(self, *, mask: Any = None) -> None:
        """End the episode at the last observation, as if `observe` had been told `truncated`."""
        if self._progress.awaiting:
            raise InputError("An action awaits its outcome. Pass that to `observe`, with `truncated=True`.")
        if self._pending is not None:
            given = self._read_mask(mask) & self._pending.mask
            self._check_last_mask(mask)
            result = self._pending.result
            self._conclude(
                Pending(result._replace(signals=np.append(result.signals[:2], np.float32(1))), given)
            )

    @guarded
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
        observed = self._reader.read_rows(size, observations, state, info, mask)
        samples = check.Samples(
            observed.obs, np.full(size, -1), observed.masks[:, :-1], observed.masks[:, -1]
        )
        rules, findings = check.examine(self._reader.rules, samples)
        if self._rules.order is not None and rules.order is not None:
            rules = replace(rules, order=rules.order & self._rules.order)  # it must hold on all samples
        self._rules = rules
        self._told += map(str, findings)
        return findings

    @guarded
    def learn_from(self, log: Log | Screening) -> Screening:
        """Start from past episodes, before the first step, as `Cohort.warm_start` does.

        A log from `read_log` is first screened with the agent's rules. The agent then keeps to current
        practice unless a policy is shown to beat it, and may stray only for as long as its returns keep up.
        An agent with no names for its columns or actions takes the log's. Gives the screening.
        """
        if not isinstance(log, Log | Screening):
            raise InputError(f"`log` must come from csrl_jax.read_log(...), not be a {type(log).__name__}.")
        if self._progress != Progress() or self._identity["log"]:
            raise InputError("An agent can learn from one log, before its first step. Make a new agent.")
        self._check_can_start_safely()
        schema = self._named_by(log if isinstance(log, Log) else log.log)
        start, fresh = warm_start.WarmStart.fitted(log, schema, self._seed), copy.copy(self)
        fresh._set_up(schema, start)
        fresh._warm_up(start)
        fresh._find_actor()
        fresh._rules, fresh._told = replace(fresh._rules, order=self._rules.order), self._told + fresh._told
        vars(self).update(vars(fresh))
        return start.screening

    def _check_can_start_safely(self) -> None:
        causes = [
            (not self._settings.is_randomised, "only the method 'auto' can take in a screening's estimates"),
            (self._rules.reads != {"obs"}, "a log holds only observations, and the rules read more"),
            (self._functions.scale_observation, "remove `scale_observation`, which 'auto' does not need"),
            (self._functions.shape_reward, "remove `shape_reward`, and shape all rewards beforehand"),
        ]
        for cause in (cause for holds, cause in causes if holds):
            raise InputError(f"This agent cannot start safely from a log: {cause}.")
        warm_start.check_learner(self._parts.learner)

    def _named_by(self, log: Log) -> Schema:
        """With the log's names for what has none yet, and the log's words and missing values."""
        (observations, actions, rules), schema = self._given, self._schema
        columns = schema.given_columns
        if schema.columns is None and hasattr(schema.spec, "shape"):
            columns = log.columns
        elif schema.columns and not schema.is_mixed and set(schema.columns) <= set(log.columns):
            columns = log.columns.only(*schema.columns)
        worded = (
            all(isinstance(label, str) for label in log.actions) and len(log.actions) == schema.num_actions
        )
        if worded and not schema.labels and not schema.first_action:
            actions = log.actions
        return Schema(observations, actions, rules, columns)

    @guarded
    def save(self, path: str | os.PathLike[str]) -> None:
        """Write everything to one `.npz` file, atomically, at any point. Only you can read it."""
        probes = self._fingerprint.take(self._probes.stacked)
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
            "probes": self._probes.described(),
            "ceiling": self._ceiling and vars(self._ceiling),
        }
        rows = np.array(self._rows, np.float32)
        arrays = {"rows": rows, **arrays, **probes}
        files.save_arrays(as_path(path), "saved agent", FORMAT_VERSION, arrays, meta, private=True)

    @guarded
    def load(self, path: str | os.PathLike[str]) -> None:
        """Go on from a saved agent, which must have had the same settings and rules as this one."""
        arrays, meta = files.load_arrays(as_path(path), "saved agent", FORMAT_VERSION)
        refuse = refusal(f"{path} holds another agent, one")
        if meta["identity"].get("log") and not self._identity["log"]:
            refuse("that began from a log", ["call `learn_from` with that log first"])
        self._fingerprint.check_settings(meta["identity"], refuse)
        if arrays["rows"].shape[1:] not in ((), (Record.width(len(self._rules), self._settings),)):
            refuse("with other settings", ["its records have another shape"])
        probes = Probes.restore(self._reader, arrays, meta["probes"], path)
        self._fingerprint.check_functions(arrays, probes.stacked, refuse)
        masks = np.empty((len(self._rules) + 1, self._shapes.num_actions), bool)
        pending = Pending(
            StepResult(Observation(self._reader.spec.obs, masks), np.empty(3, np.float32)), masks[0]
        )
        like = {
            "stepping": self._stepping,
            "learning": self._learning,
            "pending": pending if meta["pending"] else None,
        }
        found = trees.from_arrays(migrations.agent(arrays, like), like, path)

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
        self._set_ceiling(meta.get("ceiling"))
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

    def _read_mask(self, mask: Any) -> np.ndarray:
        self._limits.check_masks(mask is not None)
        return self._reader.read_mask(mask)

    def _check_has_info(self, view: View) -> None:
        if view.info is None and "info" in self._reader.reads:
            raise InputError("A rule reads `info`: pass it. `at_reset` serves only an episode's first step.")

    def _check_last_mask(self, mask: Any) -> None:
        if mask is None and self._progress.owes_mask:
            raise InputError(
                "`act` was given a mask, and the value of a truncated episode's last state depends on "
                "the mask there. Pass it as `mask`."
            )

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

"""`Agent`: the loop of `sweep`, with the caller in the environment's place."""

import copy
import math
import os
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from csrl_jax.base import files, trees
from csrl_jax.base.control import first
from csrl_jax.base.errors import InputError
from csrl_jax.base.inputs import as_array, as_path
from csrl_jax.logs.log import Log
from csrl_jax.loop.fingerprint import refusal
from csrl_jax.loop.state import Record
from csrl_jax.rules import check
from csrl_jax.rules.rule import View
from csrl_jax.screening.screening import Screening
from csrl_jax.serving import migrations, warm_start
from csrl_jax.serving.core import Core, guarded
from csrl_jax.serving.probes import Probes, is_probe
from csrl_jax.serving.programs import Observation, Signals
from csrl_jax.serving.reader import NOT_FINITE, count_rows
from csrl_jax.serving.schema import Schema

FORMAT_VERSION = 4
_UNKNOWN = np.full(3, np.nan, np.float32)


class Decision(NamedTuple):
    """The latest one: its observation as a row of a batch of one, and its `Choice` as `float[3]`."""

    row: np.ndarray
    choice: np.ndarray


class Outcome(NamedTuple):
    """One that is not shared yet, because the next `act` may narrow its hard `mask: bool[A]`.

    `choice` is what that `act` will give if it brings nothing new and no update is due; NaN if unknown.
    """

    observation: Observation
    row: np.ndarray
    reward: np.ndarray
    mask: np.ndarray
    choice: np.ndarray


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
        """It is a cohort of one, whose next episode is drawn as soon as the last has ended."""
        (self._slot,) = self._live.start(0, 1)
        self._decision: Decision | None = None
        self._outcome: Outcome | None = None
        self._owes_mask = False  # the last `act` had a mask, and none is known for the state that it led to
        self._logged = 0  # the episodes of logs that fill a planner's memory

    @property
    @guarded
    def restriction(self) -> str:
        """The name of the restriction that acts in this episode, or in the next if none is under way."""
        return self._rules.names[self._slot.learner]

    @property
    @guarded
    def awaits_outcome(self) -> bool:
        """Whether the next call must be `observe`."""
        return self._awaits

    @property
    def _awaits(self) -> bool:
        return self._decision is not None and self._outcome is None

    @guarded
    def act(self, obs: Any, info: Any = None, *, state: Any = None, mask: Any = None) -> int:
        """Choose an action, exploring inside the episode's restriction.

        Args:
            obs: the raw observation.
            info, state: for rules that read them. Within an episode, those given to `observe`
                still hold if the observation is the same.
            mask: `bool[A]`, a hard mask for this decision. The last transition's target obeys it too.
        """
        if self._awaits:
            raise InputError("`act` was called twice. First pass the last action's outcome to `observe`.")
        live, slot, outcome = self._live, self._slot, self._outcome
        step = slot.steps + (outcome is not None)
        self._limits.check(episodes=live.finished + self._logged + 1, step=step)
        given = outcome.mask if outcome and mask is None else self._read_mask(mask)
        if outcome and mask is not None:
            given &= outcome.mask
        observation, masked = self._observation(obs, state, info), mask is not None or not given.all()
        if outcome and observation is outcome.observation and not masked:
            row, choice = outcome.row, outcome.choice
        else:
            observation = observation.under(given)
            if not observation.masks[-1].any():
                advice = " If that ends the episode, call `truncate` with this mask." if outcome else ""
                raise InputError(
                    f"The hard mask allows no action at this observation, or read a NaN.{advice}"
                )
            row, choice = self._row(observation), _UNKNOWN

        self._owes_mask, live.masked = masked, live.masked or masked
        if outcome:
            self._share(row, outcome.reward, False, False)
        if live.learn([slot], [step]) or math.isnan(choice[0]):
            choice = live.decide([slot], [step], row)[0]
        self._decision, self._outcome = Decision(row, choice), None
        live.decisions += 1
        return int(choice[0]) + self._first_action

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
        if not self._awaits:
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
        if last or mask is not None or self._live.masked:
            masks = self._reader.masks(view, ended)
            row, choice = self._row(Observation(view.obs, masks)), _UNKNOWN
        else:
            row, choice, masks = self._foresee(view)
        if not last and not (masks[-1] & given).any():
            raise InputError(
                "The hard mask allows no action at this observation, so the episode must end. "
                "It also allows none if a NaN would let an action through."
            )
        if last and not ended:
            self._check_last_mask(mask)

        if not ended or is_probe(view):
            self._probes.offer(view, value)
        self._outcome = Outcome(Observation(view.obs, masks), row, value, given, choice)
        self._live.masked |= mask is not None
        self._owes_mask &= mask is None
        if last:
            self._finish(self._outcome, given, ended)

    @guarded
    def truncate(self, *, mask: Any = None) -> None:
        """End the episode at the last observation, as if `observe` had been told `truncated`."""
        if self._awaits:
            raise InputError("An action awaits its outcome. Pass that to `observe`, with `truncated=True`.")
        if self._outcome:
            given = self._read_mask(mask) & self._outcome.mask
            self._check_last_mask(mask)
            self._finish(self._outcome, given, False)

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
        self._live.rules = rules
        self._live.told += map(str, findings)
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
        if self._live.decisions or self._logged or self._identity["log"]:
            raise InputError("An agent can learn from one log, before its first step. Make a new agent.")
        self._check_can_start_safely()
        schema = self._named_by(log if isinstance(log, Log) else log.log)
        start, fresh = warm_start.WarmStart.fitted(log, schema, self._seed), copy.copy(self)
        fresh._set_up(schema, start)
        fresh._warm_up(start)
        fresh._start()
        live = fresh._live
        live.rules, live.told = replace(live.rules, order=self._rules.order), self._live.told + live.told
        vars(self).update(vars(fresh))
        return start.screening

    def _check_can_start_safely(self) -> None:
        causes = [
            (
                not self._live.settings.is_randomised,
                "only the method 'auto' can take in a screening's estimates",
            ),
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
        (arrays, meta), unpack = self._live.stored(), self._live.programs.observations.unpack
        decision, outcome = self._decision, self._outcome
        turn = {
            "decision": decision and decision._replace(row=unpack(decision.row)),
            "outcome": outcome and (unpack(outcome.row), *outcome[2:]),
        }
        meta |= {
            "identity": self._identity,
            "owes_mask": self._owes_mask,
            "logged": self._logged,
            "order": None if self._rules.order is None else sorted(self._rules.order),
            "probes": self._probes.described(),
        }
        arrays |= trees.to_arrays(turn) | self._fingerprint.take(self._probes.stacked)
        files.save_arrays(as_path(path), "saved agent", FORMAT_VERSION, arrays, meta, private=True)

    @guarded
    def load(self, path: str | os.PathLike[str]) -> None:
        """Go on from a saved agent, which must have had the same settings and rules as this one."""
        arrays, meta = files.load_arrays(as_path(path), "saved agent", FORMAT_VERSION)
        refuse, live = refusal(f"{path} holds another agent, one"), self._live
        if meta["identity"].get("log") and not self._identity["log"]:
            refuse("that began from a log", ["call `learn_from` with that log first"])
        self._fingerprint.check_settings(meta["identity"], refuse)
        probes = Probes.restore(self._reader, arrays, meta["probes"], path)
        self._fingerprint.check_functions(arrays, probes.stacked, refuse)
        arrays, meta = migrations.agent(arrays, meta, live, self._limits.first_state)
        if arrays["rows"].shape[1] != Record.width(len(self._rules), live.settings):
            refuse("with other settings", ["its records have another shape"])
        rows, spec = live.programs.observations, jax.ShapeDtypeStruct
        seen = rows.unpack(np.zeros((1, rows.width), np.uint32))
        like = {
            "decision": Decision(seen, np.empty(3, np.float32)),
            "outcome": (seen, spec((), np.float32), spec((self._schema.num_actions,), bool), _UNKNOWN),
        }
        held = {name: x for name, x in like.items() if any(key.startswith(f"['{name}']") for key in arrays)}
        turn: dict[str, Any] = trees.from_arrays(arrays, held, path)

        (self._slot,) = live.restore(arrays, meta, path)
        decision, outcome = turn.get("decision"), turn.get("outcome")
        self._decision = decision and decision._replace(row=rows.pack(decision.row))
        self._outcome = outcome and Outcome(first(outcome[0]), rows.pack(outcome[0]), *outcome[1:])
        self._probes, self._owes_mask, self._logged = probes, meta["owes_mask"], meta["logged"]
        order = None if meta["order"] is None else frozenset(map(tuple, meta["order"]))
        live.rules = replace(live.rules, order=order)

    def _observation(self, obs: Any, state: Any, info: Any) -> Observation:
        reads, earlier = self._reader.reads, self._outcome and self._outcome.observation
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
        if mask is None and self._owes_mask:
            raise InputError(
                "`act` was given a mask, and the value of a truncated episode's last state depends on "
                "the mask there. Pass it as `mask`."
            )

    def _foresee(self, view: View) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The rules must be asked now, and the same call spares `act` its own. Also gives the masks."""
        row, choice, finite = self._live.foresee(self._slot, self._slot.steps + 1, view)
        if not finite:
            raise InputError(f"The observation {NOT_FINITE}.")
        size = self._schema.num_actions
        return row, choice, row[0, -(len(self._rules) + 1) * size :].reshape(-1, size) > 0

    def _row(self, observation: Observation) -> np.ndarray:
        return self._live.programs.observations.pack([x[None] for x in jax.tree.leaves(observation)])

    def _share(self, after: np.ndarray, *signals: Any) -> None:
        if made := self._decision:
            self._live.share(self._slot, made.row[0], after[0], Signals(*made.choice.tolist(), *signals))

    def _finish(self, outcome: Outcome, mask: np.ndarray, terminated: bool) -> None:
        live, slot, observation = self._live, self._slot, outcome.observation.under(mask)
        row, has_future = self._row(observation), not terminated and observation.masks[-1].any()
        closing = live.decide([slot], [slot.steps + 1], row)[0, 2] if has_future else 0.0
        self._share(row, outcome.reward, terminated, True, True, closing)
        self._decision, self._outcome, self._owes_mask = None, None, False
        live.finish([slot], slot.number + 1, renews=True)
        (self._slot,) = live.start(slot.number + 1, 1)

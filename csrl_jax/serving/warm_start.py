"""How an agent or a cohort starts from a log: at what is shown to help, or else at current practice."""

import hashlib
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

from csrl_jax.base.columns import Columns
from csrl_jax.base.errors import InputError
from csrl_jax.base.inputs import as_array, fields_of
from csrl_jax.base.names import key, listed, pick
from csrl_jax.learners.auto.learner import AutoDQN
from csrl_jax.logs.log import Log
from csrl_jax.loop.fingerprint import Fingerprint, refusal, shaped
from csrl_jax.loop.problem import Problem
from csrl_jax.rules.rule import Rule, View
from csrl_jax.rules.sets import Restrictions
from csrl_jax.screening.screening import Screening, screen
from csrl_jax.selection.randomised import PRIOR_EPISODES, Estimates, Randomised
from csrl_jax.serving.live import Logged
from csrl_jax.serving.programs import Signals
from csrl_jax.serving.reader import Reader
from csrl_jax.serving.schema import Schema

_UPDATES = (2_000, 20_000)
"""The least and the most gradient steps on the log. Between them, there is one for every two rows."""
_TRIAL_SHARE = 0.05
"""Of the first episodes, at most about this share goes to all the rules that are not shown to help."""


def check_learner(learner: Any) -> None:
    """Only `AutoDQN` can lean to a screened policy."""
    if not isinstance(learner, AutoDQN):
        raise InputError(
            f"{type(learner).__name__} cannot start safely from a log, since it cannot keep to the screened "
            "policies. Leave `learner` out, or give an AutoDQN."
        )
    for name in ("epsilon_decay", "anchor", "logged"):
        if getattr(learner, name) != getattr(AutoDQN, name):
            raise InputError(f"learner.{name} would have no effect: a start from a log sets it. Remove it.")


@dataclass(frozen=True)
class WarmStart:
    """Of a screening whose log has the entries of the agent's observations, in their order."""

    screening: Screening

    @classmethod
    def fitted(cls, source: Log | Screening, schema: Schema, seed: int) -> "WarmStart":
        """For an agent that was not made from the log. A bare log is screened with the agent's rules."""
        log = source if isinstance(source, Log) else source.log
        own = _in_form_of(schema, log)
        if isinstance(source, Log):
            return cls(screen(own, over_rows(schema, own), seed=seed))
        if own.states != log.states or not np.array_equal(own.obs, log.obs, equal_nan=True):
            raise InputError(
                "The screening's log has another form than the agent's observations. Pass the log."
            )
        refuse = refusal(
            "The screening has rules", "Pass its log instead, which is then screened with the agent's."
        )
        if (names := source.restrictions.names) != schema.rules.names:
            refuse("with other names", [f"{listed(names)} there, and {listed(schema.rules.names)} here"])
        spec, probes = jax.ShapeDtypeStruct(log.obs.shape[1:], log.obs.dtype), None
        theirs, ours = (
            Fingerprint({}, Problem(None, None), rules, schema.num_actions, spec, schema.domain)
            for rules in (source.restrictions, over_rows(schema, own))
        )
        ours.check_masks(log.obs, theirs.masks(View(log.obs)), False, refuse)
        ours.check_functions(theirs.take(probes), probes, refuse)
        return cls(source)

    @property
    def digest(self) -> str:
        log = self.screening.log
        return hashlib.sha256(
            b"".join(x.tobytes() for x in (log.obs, log.action, log.reward, log.last))
        ).hexdigest()[:16]

    def found(self, verdict: str) -> np.ndarray:
        """`bool[K]`: the restrictions that have this verdict."""
        return self.screening.summary()["verdict"].to_numpy() == verdict

    def learner(self, settings: AutoDQN, schema: Schema) -> AutoDQN:
        """It explores only at epsilon's floor, and keeps the log in its replay for good."""
        screening, log, improves = self.screening, self.screening.log, self.found("better")[0]

        def anchor(seen: Any) -> tuple[jax.Array, jax.Array]:
            obs = schema.decode(seen)
            obs = obs[0].astype(jnp.int32) if log.states else obs
            safe = jax.nn.one_hot(screening.actions(obs), len(log.actions), dtype=jnp.float32)
            # A model of measurements blurs practice, and so takes its rarer actions too often.
            practice = screening.chances(obs) ** (1 if log.states else 2)
            return safe if improves else safe.at[0].set(practice), practice

        return replace(settings, anchor=anchor, logged=int((~log.censored).sum()), epsilon_decay=0.0)

    def bursts(self, learner: Any) -> int:
        return int(np.clip(learner.logged / 2, *_UPDATES)) // learner.updates

    def transitions(self, reader: Reader) -> Logged | None:
        """A row with no next observation is left out, and the row before it ends the episode instead."""
        log, kept = self.screening.log, ~self.screening.log.censored
        if not (size := int(kept.sum())):
            return None
        before, after = (
            reader.read_rows(size, shaped(x[kept].reshape(size, -1), reader.spec.obs), unused=unused)
            for x, unused in ((log.obs, False), (log.next_obs, log.terminated[kept]))
        )
        last = log.last | np.roll(log.censored, -1)
        signals = Signals(log.action[kept], 0.0, 0.0, log.reward[kept], log.terminated[kept], last[kept])
        return Logged(before, after, log.step[kept], signals)

    def seeded(self, selector: Randomised, state: Estimates) -> Estimates:
        """A rule that is not shown to help starts so far below current practice that it is seldom drawn."""
        screening, log, doubtful = self.screening, self.screening.log, ~self.found("better")
        spread, values = log.returns.std() or abs(screening.practice) or 1.0, screening.values.copy()
        errors = np.where(np.isfinite(values + screening.errors), screening.errors, spread / 2)
        if doubtful[0]:
            values[0], errors[0], doubtful[0] = screening.practice, spread / log.episodes**0.5, False
        errors = np.maximum(errors, spread / PRIOR_EPISODES**0.5)
        behind = -special.ndtri(_TRIAL_SHARE / 2 / max(doubtful.sum(), 1)) * np.hypot(errors, errors[0])
        values = np.where(doubtful, np.fmin(values, screening.practice - behind), values)
        known = {"values": values, "errors": errors, "spread": spread, "practice": screening.practice}
        return selector.seeded(state, **{name: jnp.asarray(x, jnp.float32) for name, x in known.items()})


def _in_form_of(schema: Schema, log: Log) -> Log:
    """The log with the agent's columns in the agent's order, and its words numbered as the agent's are."""
    own, logged = list(map(key, schema.actions)), list(map(key, log.actions))
    counted = logged == list(map(str, range(len(own))))
    if len(own) != len(logged) or (
        own != logged and not counted and (schema.labels or set(own) & set(logged))
    ):
        raise InputError(
            f"The log's actions are {listed(log.actions)}, and the agent's are {listed(schema.actions)}. "
            "Give `read_log` the agent's, in order."
        )
    entries, bare = schema.entries, [name.removeprefix("obs_") for name in schema.usual_names]
    # The entries of a dict that has no columns are known by their keys. A journal puts `obs_` before those.
    wanted = entries if schema.columns or set(entries) <= set(log.columns) else Columns(bare)
    names = pick("The log", [(name, name) for name in log.columns], wanted)
    kinds = [x.dtype for x in fields_of({"obs": schema.spec}) for _ in np.ndindex(x.shape)]

    def convert(obs: np.ndarray) -> np.ndarray:
        cells = []
        for name, entry, kind in zip(names, entries, kinds, strict=True):
            values = obs.reshape(len(obs), -1)[:, log.columns.index(name)]
            if (name in log.columns.categories) != (entry in entries.categories):
                raise InputError(
                    f"{name!r} holds words in only one of the log and the agent. "
                    "Give the agent `columns=log.columns`."
                )
            if words := log.columns.categories.get(name):
                numbers = np.append(
                    entries.only(entry).arrange(np.array(words, object)[:, None], "The log"), np.nan
                )
                values = numbers[np.nan_to_num(values, nan=-1).astype(int)]
            cells.append(as_array(name, values, None, kind))
        rows = np.stack(cells, axis=1).astype(np.float32)
        entries.check(rows, "The log")
        return cells[0].astype(np.int32) if schema.states else rows

    obs, next_obs = convert(log.obs), convert(log.next_obs)
    if schema.states and not np.isin(obs, schema.domain.ranges[0]).all():
        raise InputError(f"The log has states outside the agent's space, {schema.space}.")
    return replace(
        log, obs=obs, next_obs=next_obs, columns=entries, actions=schema.actions, states=schema.states
    )


def over_rows(schema: Schema, log: Log) -> Restrictions:
    """The agent's rules, as functions of a log's flat observations."""
    rules = schema.rules
    if getattr(schema.spec, "shape", None) == log.obs.shape[1:] and schema.spec.dtype == log.obs.dtype:
        return rules

    def flattened(rule: Rule | None) -> Rule | None:
        def mask(view: View) -> jax.Array:
            return rule.mask(View(shaped(jnp.ravel(view.obs), schema.spec)))  # type: ignore[union-attr]

        return rule and replace(rule, mask=mask, layouts=frozenset())

    return replace(rules, rules=tuple(map(flattened, rules.rules)), hard=flattened(rules.hard))

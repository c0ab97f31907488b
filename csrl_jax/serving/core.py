"""What `Agent` and `Cohort` share: one run's settings and state, its results, and its policies."""

import functools
import os
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import jax
import numpy as np

from csrl_jax.base import contexts, scaling, trees
from csrl_jax.base.errors import InputError, check_choice, check_count, check_range
from csrl_jax.base.inputs import fields_of
from csrl_jax.deployment import MANUAL_ADVICE, Budget
from csrl_jax.elimination import Elimination
from csrl_jax.learners.memory import Shapes
from csrl_jax.learners.protocol import Learner, consults
from csrl_jax.loop.chances import check_fits
from csrl_jax.loop.effects import Effects
from csrl_jax.loop.fingerprint import Fingerprint
from csrl_jax.loop.methods import Method, Run, make_settings, resolve_one
from csrl_jax.loop.problem import Problem
from csrl_jax.loop.state import Settings, State, Status
from csrl_jax.policy.greedy import Policy
from csrl_jax.policy.privacy import without_rare_features
from csrl_jax.results.collect import CAUSES
from csrl_jax.results.result import Result
from csrl_jax.rules.sets import Restrictions, as_restrictions
from csrl_jax.selection.protocol import Selector
from csrl_jax.selection.randomised import Randomised
from csrl_jax.serving.history import as_result
from csrl_jax.serving.limits import Limits
from csrl_jax.serving.live import Live
from csrl_jax.serving.probes import Probes
from csrl_jax.serving.programs import Programs
from csrl_jax.serving.reader import Reader
from csrl_jax.serving.schema import Schema
from csrl_jax.serving.warm_start import WarmStart

F = TypeVar("F", bound=Callable[..., Any])


def guarded(method: F) -> F:
    """A public method: one thread at a time runs it, under the JAX settings in which the run was made."""

    @functools.wraps(method)
    def call(self: "Core", *arguments: Any, **named: Any) -> Any:
        self._check_process()
        with self._lock:
            return self._at_home(lambda: method(self, *arguments, **named))

    return call  # type: ignore[return-value]


class Core:
    """One run whose environment is the caller's. `Agent` describes the arguments."""

    _many = False
    """Whether several episodes may be open at once."""

    def __init__(
        self,
        observations: Any,
        actions: Any,
        rules: Restrictions | None = None,
        *,
        seed: int = 0,
        learner: Learner | None = None,
        selector: Selector | Randomised | None = None,
        elimination: Elimination | None = None,
        budget: Budget | None = None,
        return_range: tuple[float, float] | None = None,
        scale_observation: scaling.Scaling = None,
        shape_reward: Callable[[jax.Array], jax.Array] | None = None,
        example_state: Any = None,
        name: str = "Agent",
        method: str | None = None,
        gamma: float | None = None,
        columns: Sequence[str] | None = None,
        probability_range: tuple[float, float] | None = None,
        _warm_start: WarmStart | None = None,
    ):
        rules = as_restrictions(rules)
        check_count("seed", seed, 0)
        if return_range is not None:
            check_range("return_range", return_range)
        shared = Method(
            None, True, learner, selector, elimination, budget=budget, probability_range=probability_range
        )
        method, parts = resolve_one(method, shared, rules, gamma=gamma, return_range=return_range)
        if parts.only is not None:
            if len(rules) > 1 and rules.hard is None:
                raise InputError(
                    f"`rules` would have no effect: the method {method!r} obeys only a hard mask."
                )
            rules = rules.only(*parts.only)
        self._lock, self._at_home, self._process = (
            threading.RLock(),
            contexts.carried(lambda f: f()),
            os.getpid(),
        )
        self._name, self._method, self._parts, self._seed = name, method, parts, seed
        self._return_range, self._example_state = return_range, example_state
        self._functions = Problem(None, None, scaling.as_function(scale_observation), shape_reward)
        self._given = observations, actions, rules
        self._set_up(Schema(observations, actions, rules, columns), _warm_start)
        self._start()

    def _start(self) -> None:
        """Set up what a subclass keeps, once the run's first state is there."""

    def _set_up(self, schema: Schema, start: WarmStart | None) -> None:
        """Make the programs and the first state. With a `start`, `_warm_up` must follow."""
        parts, rules, problem = self._parts, schema.rules, self._functions
        if start:
            parts = replace(parts, learner=start.learner(parts.learner, schema))  # type: ignore[arg-type]
        settings = make_settings(parts, self._seed, self._return_range)
        check_fits(parts.probability_range, rules, schema.num_actions)
        if (manual := bool(parts.budget and parts.budget.manual)) and not self._many:
            raise InputError(MANUAL_ADVICE)
        learner, scaled = settings.learner, problem.scale_observation is not None
        self._limits = Limits(learner, schema.space, schema.num_actions, scaled)
        if not scaled and not learner.traits.plans and not learner.traits.states:
            problem = replace(problem, scale_observation=schema.encoder(learner))
        self._schema, self._first_action = schema, schema.first_action
        self._reader = Reader(problem, schema, self._example_state)
        self._scale, programs = self._programs(settings)
        self._live = Live(programs, settings, rules, parts.learner, manual)  # type: ignore[arg-type]
        self._shaped = None if problem.shape_reward is None else jax.jit(problem.shaped)
        self._identity = trees.describe(
            {
                "env": {
                    "name": "Agent",
                    "observations": {
                        f.name: f"{f.dtype}{list(f.shape)}" for f in fields_of({"obs": schema.spec})
                    },
                    "actions": schema.num_actions,
                    "first_action": self._first_action,
                },
                **schema.identity(),
                "log": start and start.digest,
                "restrictions": rules.names,
                "declared_order": rules.order and sorted(rules.order),
                "return_range": self._return_range,
                "policy_value": False,
                "methods": {self._method: parts},
                "seeds": [self._seed],
                "unused": Effects({self._method: parts}, rules).unused_paths(),
            }
        )
        self._fingerprint = Fingerprint(
            self._identity, problem, rules, schema.num_actions, schema.spec, schema.domain
        )
        self._probes = Probes()

    def _check_process(self) -> None:
        if os.getpid() != self._process:
            raise InputError(
                f"This {type(self).__name__.lower()} belongs to the process from which this one was forked, "
                "and JAX does not survive a fork. Make it in the process that uses it."
            )

    def _warm_up(self, start: WarmStart) -> None:
        """Learn from the log, and let the screening's estimates seed the selector."""
        live = self._live
        if logged := start.transitions(self._reader):
            live.remember(logged, start.bursts(live.settings.learner))
        worse = start.found("worse") & (np.arange(len(self._rules)) > 0)
        live.told += [
            f"In the log, {self._rules.names[k]!r} does worse than current practice, so it is not tried."
            for k in np.flatnonzero(worse)
        ]
        live.seed(start.seeded(live.settings.selector, live.state.bandit.selector), worse)

    @property
    def _rules(self) -> Restrictions:
        return self._live.rules

    @property
    @guarded
    def episodes(self) -> int:
        """The number of finished episodes."""
        return self._live.finished

    @property
    @guarded
    def active(self) -> list[str]:
        """The names of the restrictions that have not been dropped."""
        return [self._rules.names[k] for k in np.flatnonzero(self._live.state.bandit.active)]

    @property
    @guarded
    def deployments(self) -> int | None:
        """Under a budget, the number of the deployment that `restriction` belongs to, from 1."""
        current = self._live.state.bandit.deployment
        return current and int(current.number)

    @property
    @guarded
    def shares(self) -> dict[str, float] | None:
        """Under a budget, each restriction's share of that deployment's episodes."""
        current = self._live.state.bandit.deployment
        return current and dict(zip(self._rules.names, current.shares.tolist(), strict=True))

    @guarded
    def result(self) -> Result:
        """The finished episodes, as the result of a sweep with one method and one seed."""
        if not self._live.records:
            raise InputError("There is no result yet: no episode has finished.")
        return self._result(np.stack(self._live.records))

    def _result(self, rows: np.ndarray, *notes: str) -> Result:
        live, state = self._live, self._live.state
        run = Run((0, 0), self._method, {}, self._rules, jax.device_get(live.settings), len(rows))
        config = self._identity | {"name": self._name, "warnings": [*live.told, *notes]}
        config["words"] = {
            "rules": self._rules.descriptions,
            "columns": list(self._schema.entries),
            "actions": list(map(str, self._schema.actions)),
        }
        config["kernel"] = {self._method: "native" if live.programs.native else "jax"}
        return as_result(
            self._reader.problem, run, rows, Status(int(state.status)), state.bandit.best, config
        )

    @guarded
    def policy(self, restriction: str | None = None, *, deployed: bool = False) -> Policy:
        """A snapshot of one learner's greedy policy; by default the active one that lately did best.

        Under a budget, `deployed` gives it as it last acted, without the training since.
        """
        live = self._live
        k = live.state.bandit.best if restriction is None else self._index(restriction)
        live.flush()
        state = live.learned(k) if self._many and not (deployed and live.frozen) else live.state
        return self._policy(state, state.acting if deployed else state.learners.states, k)

    def _index(self, restriction: str) -> int:
        check_choice("restriction", restriction, self._rules.names)
        return self._rules.names.index(restriction)

    def _policy(self, state: State, states: Any, k: int) -> Policy:
        live, name, example = self._live, self._rules.names[k], self._reader.spec
        rules, learner = self._rules.only(name), live.settings.learner
        if status := Status(int(state.status)):
            raise InputError(f"There is no policy: {CAUSES[status]}.")
        if learner.traits.plans and not state.learners.reports.switches[k]:
            raise InputError(
                f"{name!r} has no policy yet: a planner makes one when its first episode starts."
            )
        if "info" in rules.reads:
            if not self._probes.kept:
                raise InputError("A rule reads `info`, and the agent has seen none. First take a step.")
            info = self._probes.kept[-1][0].info
            example = example._replace(
                info=jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), info)
            )
        actor = live.programs.final(live.settings, states, state.bandit, np.int32(k))
        return Policy(
            learner=jax.device_get(learner),
            learner_state=without_rare_features(learner, actor, state.store),
            restrictions=rules,
            num_actions=self._schema.num_actions,
            scale_observation=self._scale,
            example=example,
            first_action=self._first_action,
            columns=self._schema.columns,
            labels=self._schema.labels,
            evidence=self._rules if consults(learner) else None,
        )

    def _programs(self, settings: Settings) -> tuple[Callable[[Any], Any] | None, Programs]:
        """What learners see of an observation, and the programs. A planner numbers its states from 0."""
        problem, rules, obs = self._reader.problem, self._reader.rules, self._reader.spec.obs
        size, first = self._schema.num_actions, self._limits.first_state
        if first:
            perceive = problem.perceive
            problem = replace(problem, scale_observation=lambda x: perceive(x) - first)

        def allowed(state: Any) -> jax.Array:
            return rules.at_observation(state + first if first else state, size)

        shapes = Shapes(
            jax.eval_shape(problem.perceive, obs), size, len(rules), allowed, self._many, None, rules.evidence
        )
        return problem.scale_observation, Programs(problem, rules, shapes, obs, settings, self._reader.look)

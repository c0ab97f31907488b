"""What `Agent` and `Cohort` share: one run's settings and state, its results, and its policies."""

import functools
import os
import threading
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from csrl_jax.agent import ceiling
from csrl_jax.agent.history import as_result
from csrl_jax.agent.limits import Limits
from csrl_jax.agent.probes import Probes
from csrl_jax.agent.reader import Reader
from csrl_jax.agent.schema import Schema
from csrl_jax.agent.steps import Logged, Steps
from csrl_jax.agent.warm_start import WarmStart
from csrl_jax.base import contexts, scaling, trees
from csrl_jax.base.errors import InputError, SweepWarning, check_count, check_range
from csrl_jax.base.inputs import fields_of
from csrl_jax.deployment import Budget
from csrl_jax.elimination import Elimination
from csrl_jax.learners.memory import Shapes
from csrl_jax.learners.protocol import Learner
from csrl_jax.loop.effects import Effects
from csrl_jax.loop.fingerprint import Fingerprint
from csrl_jax.loop.methods import Method, Run, make_settings, resolve_one
from csrl_jax.loop.problem import Problem
from csrl_jax.loop.state import Status
from csrl_jax.policy.greedy import Policy
from csrl_jax.policy.privacy import without_rare_features
from csrl_jax.results.collect import CAUSES
from csrl_jax.results.result import Result
from csrl_jax.rules.rule import Rule
from csrl_jax.rules.sets import Restrictions, as_restrictions
from csrl_jax.selection.protocol import Selector
from csrl_jax.selection.randomised import Randomised

F = TypeVar("F", bound=Callable[..., Any])
_CHUNK = 256
_BY_HAND = Rule(lambda view: jnp.bool(True))
"""Marks a set as having a hard mask. The masks themselves arrive as data."""


class Progress(NamedTuple):
    """Where the conversation stands.

    Attributes:
        steps, length: outcomes observed, in all and in this episode.
        awaiting: an action has been given, and its outcome not yet observed.
        masked: masks have been passed by hand, at any time.
        owes_mask: the last `act` had a mask, and no mask is known for the state that it led to.
        logged: the episodes of logs that fill a planner's memory.
        bursts: those of updates made on a log.
    """

    steps: int = 0
    length: int = 0
    awaiting: bool = False
    masked: bool = False
    owes_mask: bool = False
    logged: int = 0
    bursts: int = 0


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
        _warm_start: WarmStart | None = None,
    ):
        rules = as_restrictions(rules)
        check_count("seed", seed, 0)
        if return_range is not None:
            check_range("return_range", return_range)
        shared = Method(None, True, learner, selector, elimination, budget=budget)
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

    def _set_up(self, schema: Schema, start: WarmStart | None) -> None:
        """Make the programs and the first state. With a `start`, call `_warm_up` next."""
        parts, rules, problem = self._parts, schema.rules, self._functions
        if start:
            parts = replace(parts, learner=start.learner(parts.learner, schema))  # type: ignore[arg-type]
        settings = make_settings(parts, self._seed, self._return_range)
        learner, scaled = settings.learner, problem.scale_observation is not None
        self._limits = Limits(learner, schema.space, schema.num_actions, scaled)
        if not scaled and not learner.traits.plans and not learner.traits.states:
            problem = replace(problem, scale_observation=schema.encoder(learner))
        self._schema, self._rules, self._first_action = schema, rules, schema.first_action
        self._reader = Reader(problem, schema, self._example_state)
        self._build(learner, self._limits.first_state)
        self._shaped = None if problem.shape_reward is None else jax.jit(problem.shaped)
        self._settings = jax.device_put(settings)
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
        self._progress = Progress()
        self._steps.check_memory(self._settings)
        self._stepping, self._learning = self._steps.init(self._settings)
        self._rows: list[np.ndarray] = []
        self._told: list[str] = []
        self._probes = Probes()
        self._ceiling = ceiling.Ceiling() if ceiling.applies(parts.learner) else None
        self._start()

    def _start(self) -> None:
        """Set up what a subclass keeps, once the run's first state is there."""

    def _check_process(self) -> None:
        if os.getpid() != self._process:
            raise InputError(
                f"This {type(self).__name__.lower()} belongs to the process from which this one was forked, "
                "and JAX does not survive a fork. Make it in the process that uses it."
            )

    def _warm_up(self, start: WarmStart) -> None:
        """Learn from the log, and let the screening's estimates seed the selector."""
        if logged := start.transitions(self._reader):
            self._remember(logged)
            self._train_on_log(start.bursts(self._settings.learner))
        bandit = self._learning.bandit
        worse = start.found("worse") & (np.arange(len(self._rules)) > 0)
        self._told += [
            f"In the log, {self._rules.names[k]!r} does worse than current practice, so it is not tried."
            for k in np.flatnonzero(worse)
        ]
        bandit = bandit._replace(active=bandit.active & ~worse)
        bandit = self._steps.seeded(
            self._settings, bandit, start.seeded(self._settings.selector, bandit.selector)
        )
        self._learning = self._learning._replace(bandit=bandit).deployed()

    @property
    @guarded
    def episodes(self) -> int:
        """The number of finished episodes."""
        return len(self._rows)

    @property
    @guarded
    def active(self) -> list[str]:
        """The names of the restrictions that have not been dropped."""
        return [self._rules.names[k] for k in np.flatnonzero(self._learning.bandit.active)]

    @property
    @guarded
    def deployments(self) -> int | None:
        """Under a budget, the number of the deployment that `restriction` belongs to, from 1."""
        current = self._learning.bandit.deployment
        return current and int(current.number)

    @property
    @guarded
    def shares(self) -> dict[str, float] | None:
        """Under a budget, each restriction's share of that deployment's episodes."""
        current = self._learning.bandit.deployment
        return current and dict(zip(self._rules.names, current.shares.tolist(), strict=True))

    @guarded
    def result(self) -> Result:
        """The finished episodes, as the result of a sweep with one method and one seed."""
        if not self._rows:
            raise InputError("There is no result yet: no episode has finished.")
        return self._result(np.stack(self._rows))

    def _result(self, rows: np.ndarray, *notes: str) -> Result:
        settings, learning = jax.device_get(self._settings), self._learning
        run = Run((0, 0), self._method, {}, self._rules, settings, len(rows))
        config = self._identity | {"name": self._name, "warnings": [*self._told, *notes]}
        config["kernel"] = {self._method: "native" if self._steps.native else "jax"}
        status, best = Status(int(learning.status)), int(learning.bandit.best)
        return as_result(self._reader.problem, run, rows, status, best, config)

    @guarded
    def policy(self, restriction: str | None = None, *, deployed: bool = False) -> Policy:
        """A snapshot of one learner's greedy policy; by default the active one that lately did best.

        Under a budget, `deployed` gives it as it last acted, without the training since.
        """
        if status := Status(int(self._learning.status)):
            raise InputError(f"There is no policy: {CAUSES[status]}.")
        name = self._rules.names[int(self._learning.bandit.best)] if restriction is None else restriction
        rules, example = self._rules.only(name), self._reader.spec
        plans = self._learning.learners.reports.switches[self._rules.names.index(name)]
        if self._settings.learner.traits.plans and not plans:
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
        states = self._learning.acting if deployed else self._learning.learners.states
        k = np.int32(self._rules.names.index(name))
        state = self._steps.final(self._settings, states, self._learning.bandit, k)
        return Policy(
            learner=jax.device_get(self._settings.learner),
            learner_state=without_rare_features(self._settings.learner, state, self._stepping.store),
            restrictions=rules,
            num_actions=self._shapes.num_actions,
            scale_observation=self._scale,
            example=example,
            first_action=self._first_action,
            columns=self._schema.columns,
            labels=self._schema.labels,
        )

    def _build(self, learner: Learner, first_state: int) -> None:
        """Make the programs. A planner's tables start at the observation `first_state`."""
        problem, rules, size, obs = (
            self._reader.problem,
            self._reader.rules,
            self._reader.num_actions,
            self._reader.spec.obs,
        )
        if first_state:
            perceive = problem.perceive
            problem = replace(problem, scale_observation=lambda x: perceive(x) - first_state)

        def allowed(state: Any) -> jax.Array:
            return rules.at_observation(state + first_state if first_state else state, size)

        self._first_state, self._scale = first_state, problem.scale_observation
        self._shapes = Shapes(jax.eval_shape(problem.perceive, obs), size, len(rules), allowed)
        self._steps = Steps(problem, rules, self._shapes, obs, learner)

    def _advance(self, **changes: Any) -> None:
        self._progress = self._progress._replace(**changes)

    @property
    def _trained_rules(self) -> Restrictions:
        """A mask passed by hand may veto a rule's only action, and then its learner has work to do."""
        if self._progress.masked and self._rules.single_action.any():
            return replace(self._rules, hard=_BY_HAND)
        return self._rules

    def _learn(self, first: int, count: int) -> Any:
        """`count` bursts, with the randomness of the steps from `first`. Gives the chosen learner's actor."""
        stepping, learning = self._stepping, self._learning
        learners, store, actor = self._steps.learn(
            self._settings,
            self._trained_rules,
            learning.bandit,
            learning.learners,
            stepping.store,
            np.int64(first).astype(np.int32),  # the count of steps goes round, as in `StepState`
            np.int32(count),
        )
        self._stepping, self._learning = stepping._replace(store=store), learning._replace(learners=learners)
        return actor

    def _train_on_log(self, bursts: int) -> None:
        """Updates on a log. They take their randomness from negative steps, which acting never reaches."""
        for done in range(0, bursts, _CHUNK):
            count = min(_CHUNK, bursts - done)
            self._advance(bursts=self._progress.bursts + count)
            self._learn(-self._progress.bursts, count)
            jax.block_until_ready(self._learning)

    def _remember(self, logged: Logged) -> None:
        size = len(logged.action)
        for start in range(0, size, _CHUNK):
            at = np.minimum(np.arange(start, start + _CHUNK), size - 1)
            chunk, count = jax.tree.map(lambda x, at=at: x[at], logged), np.int32(min(_CHUNK, size - start))
            store = self._steps.remember(self._settings, self._stepping.store, chunk, count)
            self._stepping = self._stepping._replace(store=store)

    def _watch(self, steps: Iterable[ceiling.Step]) -> None:
        """Keep the learner's bound above the rewards of these steps."""
        own, learner = self._ceiling, self._parts.learner
        if own and (notes := [note for step in steps if (note := own.add(learner, step))]):
            self._set_ceiling(vars(own))
            self._tell(notes[-1])

    def _set_ceiling(self, stored: dict[str, Any] | None) -> None:
        """The bounds are traced, so nothing is compiled again."""
        if self._ceiling:
            self._ceiling = ceiling.Ceiling(**stored or {})
            parts = replace(self._parts, learner=self._ceiling.raised(self._parts.learner))
            self._settings = jax.device_put(make_settings(parts, self._seed, self._return_range))

    def _tell(self, note: str) -> None:
        self._told.append(note)
        warnings.warn(note, SweepWarning, stacklevel=8)

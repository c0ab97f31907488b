"""Restricted LSVI-UCB (Jin et al., 2020) under a switching rule (Wang, Zhou and Gu, 2021)."""

from typing import NamedTuple

import jax.numpy as jnp
from chex import ArrayTree
from flax import struct
from gymnax.environments import spaces
from gymnax.environments.environment import Environment, EnvParams
from jax import Array

from csrl_jax.base.control import take
from csrl_jax.base.errors import InputError, check_count, check_number
from csrl_jax.base.masks import masked_argmax
from csrl_jax.learners.lsvi.finite import Counts, Regressions, Table
from csrl_jax.learners.lsvi.model import Planning
from csrl_jax.learners.lsvi.ridge_regression import Features, Information, of_each_action
from csrl_jax.learners.lsvi.stored import Linear, StoredTransitions
from csrl_jax.learners.memory import Shapes
from csrl_jax.learners.planning import ModelView, replan_if
from csrl_jax.learners.protocol import Choice, Learner, Report, Traits, blank_report
from csrl_jax.switching import Progress, SwitchEveryEpisode, Switching


class Plan(NamedTuple):
    """A learner's state: its frozen policy, and the evidence and report from when it was made."""

    policy: Table | Linear
    evidence: Information
    report: Report


class PolicyAtStep(NamedTuple):
    """A policy at one step of an episode."""

    policy: Table | Linear
    step: Array


@struct.dataclass
class LSVI(Learner):
    """Least-squares value iteration with upper confidence bounds, for episodes of at most H steps.

    Give `states` if observations are state numbers: an episode then has a fixed cost. Otherwise
    give `capacity`, and transitions are stored.

    Attributes:
        horizon: H.
        features: `(obs, action) -> float[d]`, written with `jax.numpy`. None is one-hot.
        states: S, where observations are whole numbers from 0 to S - 1.
        capacity: the most episodes that can be stored, and so played.
        switching: when to make a new policy.
        beta: the weight of the bonus.
        ridge: lambda, the regression's penalty.
        max_reward: the largest expected reward of a step. Q is capped at this times the steps left.
    """

    horizon: int = struct.field(pytree_node=False)
    features: Features | None = struct.field(pytree_node=False, default=None)
    states: int | None = struct.field(pytree_node=False, default=None)
    capacity: int | None = struct.field(pytree_node=False, default=None)
    switching: Switching = struct.field(default_factory=SwitchEveryEpisode)
    beta: float = 1.0
    ridge: float = 1.0
    max_reward: float = 1.0

    @property
    def traits(self) -> Traits:
        return Traits(plans=True, states=self.states, horizon=self.horizon)

    def check(self) -> None:
        check_count("learner.horizon", self.horizon)
        if (self.states is None) == (self.capacity is None):
            raise InputError(
                "LSVI takes either `states`, if observations are state numbers, or else `capacity`, "
                f"the episodes to store. It got states={self.states!r} and capacity={self.capacity!r}."
            )
        if self.states is None:
            check_count("learner.capacity", self.capacity)
        else:
            check_count("learner.states", self.states)
        if not callable(self.features) and (self.features is not None or self.states is None):
            raise InputError(
                "learner.features must be a function `(obs, action) -> float[d]`, or None for one-hot "
                f"features, which need `states`. It is of type {type(self.features).__name__}."
            )
        if isinstance(self.switching, type) or not hasattr(self.switching, "due"):
            raise InputError(
                "learner.switching must be SwitchEveryEpisode(), SwitchInBatches(...) or "
                f"SwitchRarely(...), not {self.switching!r}."
            )
        self.switching.check()
        check_number("learner.beta", self.beta, 0, 1e15)
        check_number("learner.ridge", self.ridge, 1e-6, 1e15)
        check_number("learner.max_reward", self.max_reward, 0, 1e15)

    def check_task(self, env: Environment, params: EnvParams, episodes: int) -> None:
        if params.max_steps_in_episode > self.horizon:
            raise InputError(
                f"learner.horizon is {self.horizon}, but episodes can last {params.max_steps_in_episode} "
                "steps. Raise it, or lower `max_steps_in_episode` in env_params."
            )
        if self.capacity is not None and episodes > self.capacity:
            raise InputError(f"learner.capacity is {self.capacity}, too small to store {episodes} episodes.")
        if self.states is not None:
            space = env.observation_space(params)
            if isinstance(space, spaces.Discrete) and space.n != self.states:
                raise InputError(
                    f"learner.states is {self.states}, but the environment has {space.n} states."
                )

    def memory(self, shapes: Shapes) -> Counts | Regressions | StoredTransitions:
        common = (shapes, self.horizon, self.ridge)
        if self.features is None:
            return Counts(*common, self.states or 0)
        if self.states is None:
            return StoredTransitions(*common, self.capacity or 0, self.features)
        return Regressions(*common, self.states, self.features)

    def init(self, key: Array, shapes: Shapes, unrestricted: Array) -> Plan:
        return Plan(
            self.memory(shapes).blank_policy(), Information.none(self.horizon), blank_report(self, shapes)
        )

    def at_step(self, state: Plan, step: Array | int | None) -> PolicyAtStep:
        """Steps past the horizon use the last step's policy."""
        if step is None:
            raise InputError(
                "An LSVI policy depends on the step of the episode: pass `step`, counted from 0."
            )
        return PolicyAtStep(state.policy, jnp.clip(step, 0, self.horizon - 1))

    def act(self, key: Array, state: PolicyAtStep, obs: ArrayTree, allowed: Array) -> Choice:
        action, value = self._choose(state, obs, allowed)
        return Choice(action, value, value)

    def greedy(self, state: PolicyAtStep, obs: ArrayTree, allowed: Array) -> Array:
        """The same as `act`: the bonus is part of the policy."""
        return self._choose(state, obs, allowed)[0]

    def _choose(self, state: PolicyAtStep, obs: ArrayTree, allowed: Array) -> tuple[Array, Array]:
        if isinstance(state.policy, Table):
            return state.policy.choose(state.step, jnp.asarray(obs), allowed)
        assert self.features is not None
        q = take(state.policy, state.step).q(of_each_action(self.features, obs, len(allowed)))
        action = masked_argmax(q, allowed)
        return action, q[action]

    def update(self, key: Array, state: Plan, view: ModelView) -> tuple[Plan, Report]:
        return self.update_if(True, key, state, view)

    def update_if(self, due: Array | bool, key: Array, state: Plan, view: ModelView) -> tuple[Plan, Report]:
        """Make a new policy if a switch is due. Otherwise the last policy and its report stand."""
        model, store, _ = view
        first = state.report.switches == 0
        progress = Progress(
            episodes=store.evidence.episodes,
            last_switch=state.evidence.episodes,
            policies=state.report.switches,
            growth=store.evidence.log_det.since(state.evidence.log_det),
            dim=model.dim,
        )

        def switch(old: Plan, seen: ArrayTree, k: Array) -> Plan:
            caps = self.max_reward * jnp.arange(self.horizon, 0, -1, dtype=jnp.float32)
            policy, report = model.plan(seen, k, old.policy, Planning(self.beta, caps))
            # A first policy has no predecessor. It must not look converged for as long as it is kept.
            loss = jnp.where(first, caps[0], report.loss)
            return Plan(policy, store.evidence, Report(loss, report.q, switches=old.report.switches + 1))

        state = replan_if(due & (first | self.switching.due(progress)), switch, state, view)
        return state, state.report

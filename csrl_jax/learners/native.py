"""The deep learners on the native kernel. States, sampling and exploration stay in JAX."""

import math
from collections.abc import Iterable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from chex import ArrayTree
from jax import Array, lax

from csrl_jax.base.control import first, stack_of_one
from csrl_jax.learners.auto import heads
from csrl_jax.learners.auto.learner import AutoDQN
from csrl_jax.learners.auto.replay import SharedBatch
from csrl_jax.learners.deep import common
from csrl_jax.learners.deep.dqn import DoubleDQN
from csrl_jax.learners.deep.optimizer import NetworkState
from csrl_jax.learners.deep.prioritized import SampleLosses, WeightedBatch
from csrl_jax.learners.deep.rainbow import Rainbow, Weights
from csrl_jax.learners.network import Layer, layers_of, params_of
from csrl_jax.learners.pqn.learner import PQN, Actor, Lesson
from csrl_jax.learners.pqn.rollout import Note, Rollout, at, successors
from csrl_jax.learners.protocol import Choice, Learner, NotedChoice, Report, update_in_stack
from csrl_jax.learners.replay import Batch
from csrl_jax.native import calls
from csrl_jax.native.calls import Head

_COPIES = ("params", "mean", "square", "target")


def _copies(state: NetworkState) -> list[Any]:
    return [getattr(state, name) for name in _COPIES]


def _replaced(state: NetworkState, updates: Array, copies: Iterable[ArrayTree]) -> NetworkState:
    return state._replace(updates=updates, **dict(zip(_COPIES, copies, strict=True)))


def _burst(learner: DoubleDQN | Rainbow | AutoDQN, batch: Batch | SharedBatch) -> tuple[Array, ...]:
    obs, next_obs = map(jax.vmap(common.flatten), (batch.obs, batch.next_obs))
    schedule = calls.numbers(learner.learning_rate, learner.target_period)
    return obs, next_obs, batch.action, batch.reward, batch.discount, *schedule


class NativeDQN(DoubleDQN):
    def act(self, key: Array, state: NetworkState, obs: ArrayTree, allowed: Array) -> Choice:
        x = common.flatten(common.batch_of_one(obs))
        q = self.value_scale * calls.outputs(layers_of(state.params), x)[0]
        return common.epsilon_greedy(key, q, allowed, chance=common.epsilon(self, state), gamma=self.gamma)


@update_in_stack.register
def _train_dqn(
    learner: NativeDQN, key: Array, states: NetworkState, k: Array, burst: Batch
) -> tuple[NetworkState, Report]:
    stack: calls.Stack[list[Layer], None] = calls.Stack(
        states.updates, [*map(layers_of, _copies(states))], ()
    )
    huber = math.inf if learner.huber is None else learner.huber
    settings = calls.numbers(learner.value_scale, huber, *(learner.value_range or (-math.inf, math.inf)))
    given = _burst(learner, burst), k, stack, burst.next_allowed, settings
    stack, (loss, q) = calls.train(Head.PLAIN, *given, results=[(), ()], option=learner.double)
    return _replaced(states, stack.updates, map(params_of, stack.networks)), Report(loss, q)


def _means(weights: Weights) -> list[Layer]:
    return [*layers_of(weights.torso), *weights.mean]


class NativeRainbow(Rainbow):
    def _noisy_values(self, weights: Weights, obs: ArrayTree, noise: Array) -> Array:
        given = _means(weights), common.flatten(obs), weights.spread, noise, calls.numbers(*self.value_range)
        actions = len(weights.mean[-1].bias) // self.atoms - 1
        return calls.forward(Head.ATOMS, *given, actions=actions, option=self.atoms)


@update_in_stack.register
def _train_rainbow(
    learner: NativeRainbow, key: Array, states: NetworkState, k: Array, burst: WeightedBatch
) -> tuple[NetworkState, Report]:
    copies, weights = _copies(states), burst.weights.astype(jnp.float32)
    stack = calls.Stack(states.updates, [*map(_means, copies)], [each.spread for each in copies])
    settings = calls.numbers(learner.gradient_clip, *learner.value_range)
    more = burst.batch.next_allowed, weights, learner._noise(key, states.params), settings
    given = _burst(learner, burst.batch), k, stack, more
    stack, (losses, q) = calls.train(Head.ATOMS, *given, results=[weights.shape] * 2, option=learner.atoms)
    copies = [
        Weights(params_of(x[:1]), tuple(x[1:]), spread)
        for x, spread in zip(stack.networks, stack.extras, strict=True)
    ]
    report = Report(losses.mean(), q.mean(), SampleLosses(burst.slots, losses))
    return _replaced(states, stack.updates, copies), report


class NativeAuto(AutoDQN):
    def _outputs(self, weights: heads.Weights, x: Array) -> Array:
        if len(x) > 1:
            return heads.on_features(weights, calls.outputs(weights.torso, x))
        return calls.forward(Head.SHARED, weights.torso, x, weights[1:], actions=len(weights.rows) - 1)

    def _train(
        self, due: Array | bool, state: NetworkState, burst: SharedBatch, brief: Array
    ) -> tuple[NetworkState, Array]:
        """Only a CPU calls this, and only when an update is due. Unlike a branch, the loops copy nothing."""
        found = state, jnp.zeros((burst.trains.shape[-1], 4), jnp.float32)
        for wanted, count in ((brief, self._brief_updates), (~brief, self.updates)):
            part = SharedBatch._make([*(x[:count] for x in burst[:7]), None])
            found = lax.fori_loop(0, jnp.int32(wanted), partial(self._on_kernel, part), found)
        return found

    def _on_kernel(
        self, burst: SharedBatch, _: Array, old: tuple[NetworkState, Array]
    ) -> tuple[NetworkState, Array]:
        state = old[0]
        copies = _copies(state)
        one = calls.Stack(state.updates, [each.torso for each in copies], [each[1:] for each in copies])
        given = _burst(self, burst), 0, jax.tree.map(lambda x: x[None], one), burst.trains, burst.next_allowed
        stack, (sums,) = calls.train(Head.SHARED, *given, results=[(burst.trains.shape[-1], 4)])
        updates, *parts = jax.tree.map(lambda x: x[0], stack)
        copies = [heads.Weights(torso, *head) for torso, head in zip(*parts, strict=True)]
        return _replaced(state, updates, copies), sums


class CrowdAuto(AutoDQN):
    """Episodes have different heads, so only their torso is the kernel's."""

    def _outputs(self, weights: heads.Weights, x: Array) -> Array:
        return heads.on_features(weights, calls.outputs(weights.torso, x))


class NativePQN(PQN):
    def _outputs(self, layers: tuple[Layer, ...], obs: ArrayTree, rows: Array | None = None) -> Array:
        return calls.outputs(layers, common.flatten(obs), rows)

    def _look_ahead(self, state: NetworkState, rollout: Rollout) -> Array:
        """What these weights gave when the next step was decided is not worked out again."""
        after = successors(rollout.steps)
        noted, updates = at(rollout.notes, after)
        known = (after != jnp.arange(len(after))) & (updates == state.updates)
        rows = jnp.where(known, calls.NO_ROW, rollout.steps.next_obs)
        return jnp.where(known[:, None], noted, self._outputs(state.params, rollout.table, rows))

    def _fit(self, due: Array, state: NetworkState, lesson: Lesson) -> tuple[NetworkState, Array]:
        one: calls.Stack = calls.Stack(state.updates, [state.params, state.mean, state.square], ())
        settings = calls.numbers(
            self.learning_rate, math.inf if self.gradient_bound is None else self.gradient_bound
        )
        given = due, 0, stack_of_one(one), common.flatten(lesson.obs), lesson[1:], settings
        count = lesson.trains.shape[1]
        stack, (losses,) = calls.train(Head.LAMBDA, *given, results=[(count,)], option=count)
        updates, (params, mean, square), _ = first(stack)
        return state._replace(params=params, mean=mean, square=square, updates=updates), losses


class CrowdPQN(NativePQN):
    def act(self, key: Array, state: Actor, obs: ArrayTree, allowed: Array) -> NotedChoice:  # type: ignore[override]
        """XLA makes one call of the two."""
        note = Note(self._outputs(state.layers, common.batch_of_one(obs))[0], state.updates)
        return NotedChoice(*super().act(key, state, obs, allowed), note)


_NATIVE: dict[type, type] = {
    DoubleDQN: NativeDQN,
    Rainbow: NativeRainbow,
    AutoDQN: NativeAuto,
    PQN: NativePQN,
}


def suits(learner: Learner) -> bool:
    """Whether the kernel computes what `learner` does. A CPU's tensorfloat32 is float32."""
    if type(learner) not in _NATIVE or not isinstance(learner, DoubleDQN | Rainbow):
        return type(learner) in _NATIVE
    plain = learner.network is None and learner.optimizer is None
    return plain and learner.moments == "float32" and learner.precision != "bfloat16"


def on_kernel(learner: Learner, crowd: bool = False) -> Learner:
    """A learner that `suits` the kernel, on it. It is for use inside a traced function, and is no pytree.

    One for a `crowd` decides under `vmap`. Rainbow's noise differs by episode, so it then stays in JAX.
    """
    kinds = _NATIVE | {AutoDQN: CrowdAuto, PQN: CrowdPQN, Rainbow: Rainbow} if crowd else _NATIVE
    return kinds[type(learner)](**vars(learner))

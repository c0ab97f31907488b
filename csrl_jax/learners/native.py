"""The deep learners on the native kernel. States, sampling and exploration stay in JAX."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from csrl_jax.learners.auto import network
from csrl_jax.learners.auto.learner import AutoDQN
from csrl_jax.learners.deep import common
from csrl_jax.learners.deep.dqn import DoubleDQN
from csrl_jax.learners.deep.optimizer import NetworkState
from csrl_jax.learners.deep.prioritized import SampleLosses, WeightedBatch
from csrl_jax.learners.deep.rainbow import Layer, Rainbow, Weights
from csrl_jax.learners.protocol import Choice, Report, update_in_stack
from csrl_jax.learners.replay import Batch, SharedBatch
from csrl_jax.native import calls

_NETWORKS = ("params", "mean", "square", "target")


def _layers(params: Any) -> list[Layer]:
    """Flax's dense layers, in order."""
    return [Layer(**params[f"Dense_{i}"]) for i in range(len(params))]


def _params(layers: Any) -> dict[str, Any]:
    return {f"Dense_{i}": layer._asdict() for i, layer in enumerate(layers)}


def _transitions(batch: Batch) -> tuple[Array, ...]:
    obs, next_obs = map(jax.vmap(common.flatten), (batch.obs, batch.next_obs))
    return obs, next_obs, batch.action, batch.reward, batch.discount, batch.next_allowed


def _replaced(states: NetworkState, updates: Array, networks: Any) -> NetworkState:
    return states._replace(updates=updates, **dict(zip(_NETWORKS, networks, strict=True)))


class NativeDQN(DoubleDQN):
    def act(self, key: Array, state: NetworkState, obs: Any, allowed: Array) -> Choice:
        q = (
            self.value_scale
            * calls.forward(_layers(state.params), common.flatten(common.batch_of_one(obs)))[0]
        )
        return common.epsilon_greedy(key, q, allowed, chance=common.epsilon(self, state), gamma=self.gamma)

    def _update_in_stack(
        self, key: Array, states: NetworkState, k: Array, burst: Batch
    ) -> tuple[Any, Report]:
        stack = calls.Stack(states.updates, [_layers(getattr(states, name)) for name in _NETWORKS])
        huber, bounds = (
            math.inf if self.huber is None else self.huber,
            self.value_range or (-math.inf, math.inf),
        )
        settings = self.learning_rate, self.target_period, self.value_scale, huber, *bounds
        stack, (loss, q) = calls.train_dqn(
            stack, k, _transitions(burst), settings=settings, double=self.double
        )
        return _replaced(states, stack.updates, map(_params, stack.networks)), Report(loss, q)


def _means(weights: Weights) -> list[Layer]:
    return [*_layers(weights.torso), *weights.mean]


class NativeRainbow(Rainbow):
    def _noisy_values(self, weights: Weights, obs: Any, noise: Array) -> Array:
        return calls.rainbow_values(
            _means(weights),
            weights.spread,
            common.flatten(obs),
            noise,
            atoms=self.atoms,
            span=self.value_range,
        )

    def _update_in_stack(
        self, key: Array, states: NetworkState, k: Array, burst: WeightedBatch
    ) -> tuple[Any, Report]:
        networks = [getattr(states, name) for name in _NETWORKS]
        stack, (losses, q) = calls.train_rainbow(
            calls.Stack(states.updates, [*map(_means, networks), *(each.spread for each in networks)]),
            k,
            _transitions(burst.batch),
            weights=burst.weights.astype(jnp.float32),
            noise=self._noise(key, states.params),
            settings=(self.learning_rate, self.target_period, self.gradient_clip, *self.value_range),
            atoms=self.atoms,
        )
        pairs: Any = zip(stack.networks[:4], stack.networks[4:], strict=True)
        networks = [Weights(_params(means[:1]), tuple(means[1:]), spreads) for means, spreads in pairs]
        report = Report(losses.mean(), q.mean(), SampleLosses(burst.slots, losses))
        return _replaced(states, stack.updates, networks), report


class NativeAuto(AutoDQN):
    def _outputs(self, weights: network.Weights, x: Array) -> Array:
        return calls.head_values(*weights, x)

    def _train(self, due: Any, state: NetworkState, burst: SharedBatch) -> tuple[NetworkState, Array]:
        """Only the CPU driver calls this, and only when an update is due."""
        networks = [getattr(state, name) for name in _NETWORKS]
        stack = calls.Stack(
            state.updates, [*(each.torso for each in networks), *(each[1:] for each in networks)]
        )
        stack, sums = calls.train_heads(
            jax.tree.map(lambda x: x[None], stack),
            burst[:7],
            settings=(self.learning_rate, self.target_period),
        )
        updates, parts = jax.tree.map(lambda x: x[0], stack)
        networks = [network.Weights(torso, *head) for torso, head in zip(parts[:4], parts[4:], strict=True)]
        return _replaced(state, updates, networks), sums


update_in_stack.register(NativeDQN, NativeDQN._update_in_stack)
update_in_stack.register(NativeRainbow, NativeRainbow._update_in_stack)
_NATIVE: dict[type, type] = {DoubleDQN: NativeDQN, Rainbow: NativeRainbow, AutoDQN: NativeAuto}


def suits(learner: Any) -> bool:
    """Whether the kernel computes what `learner` does. A CPU's tensorfloat32 is float32."""
    if type(learner) is AutoDQN:
        return True
    plain = type(learner) in _NATIVE and learner.network is None and learner.optimizer is None
    return plain and learner.moments == "float32" and learner.precision != "bfloat16"


def on_kernel(learner: Any) -> Any:
    """A learner that `suits` the kernel, on it. It is for use inside a traced function, and is no pytree."""
    return _NATIVE[type(learner)](**vars(learner))

"""What a sweep's own networks, features and `policy_value` compute, so that a change to them is noticed."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from chex import ArrayTree

from csrl_jax.base import contexts, xla
from csrl_jax.learners.deep.dqn import DoubleDQN
from csrl_jax.learners.deep.rainbow import Rainbow
from csrl_jax.learners.lsvi.learner import LSVI
from csrl_jax.learners.protocol import Learner
from csrl_jax.loop.problem import Problem

_PREFIX, _STATES = "code.", 32


def _outputs(network: nn.Module, obs: ArrayTree) -> object:
    """At weights from NumPy's frozen generator, which no version of JAX or Flax changes."""
    rng = np.random.RandomState(0)

    def weights(x: jax.ShapeDtypeStruct) -> np.ndarray:
        return (rng.normal(size=x.shape) / math.sqrt(math.prod(x.shape[:-1]))).astype(x.dtype)

    return network.apply(jax.tree.map(weights, jax.eval_shape(network.init, jax.random.key(0), obs)), obs)


def _values(problem: Problem) -> jax.Array:
    """Those of a few arbitrary policies."""

    def policy(shift: jax.Array, obs: ArrayTree, step: jax.Array | int = 0) -> jax.Array:
        total = sum(jnp.sum(jnp.asarray(x).astype(jnp.int32), dtype=jnp.int32) for x in jax.tree.leaves(obs))
        return (shift + shift // 2 * total + jnp.int32(step)) % problem.num_actions

    value: Any = problem.policy_value
    return jax.lax.map(
        lambda shift: value(partial(policy, shift)), xla.barrier(jnp.arange(4, dtype=np.int32))
    )


def answers(problem: Problem, learners: Sequence[Learner], obs: ArrayTree) -> dict[str, np.ndarray]:
    """Named arrays to store, from some of the stacked raw observations `obs`."""

    @contexts.true_float32()
    def ask(obs: ArrayTree) -> Mapping[str, object]:
        found: dict[str, object] = (
            {} if problem.policy_value is None else {"0.policy_value": _values(problem)}
        )
        seen, asked = jax.vmap(problem.perceive)(obs), dict[int, object]()
        actions = np.linspace(0, problem.num_actions - 1, _STATES).round().astype(np.int32)
        code: object
        run: Callable[[], object]
        for i, learner in enumerate(learners):
            if isinstance(learner, DoubleDQN | Rainbow) and (network := learner.network) is not None:
                name, code, run = "network", network, partial(_outputs, network, seen)
            elif isinstance(learner, LSVI) and learner.features:
                name, code, run = (
                    "features",
                    learner.features,
                    partial(_features, learner.features, seen, actions),
                )
            else:
                continue
            if id(code) not in asked:
                asked[id(code)] = run()
            found[f"{i}.learner.{name}"] = asked[id(code)]
        return found

    some = jax.tree.map(lambda x: x[np.linspace(0, len(x) - 1, _STATES).astype(int)], obs)
    program = jax.jit(ask, compiler_options=contexts.compiler_options())
    found = program(some) if program.eval_shape(some) else {}
    return {_PREFIX + name: np.asarray(x, float) for name, x in found.items()}


def _features(features: Callable[..., object], obs: ArrayTree, actions: np.ndarray) -> jax.Array:
    return jax.vmap(lambda *pair: jnp.asarray(features(*pair), jnp.float32))(obs, actions)


def differences(now: Mapping[str, np.ndarray], stored: Mapping[str, np.ndarray]) -> Iterator[str]:
    """In words. A network may compute in bfloat16, which another device rounds otherwise."""
    for name in (name for name in now if name in stored):
        before, share = stored[name], 2e-2 if name.endswith("network") else 1e-4
        slack = share * np.max(np.abs(before), where=np.isfinite(before), initial=0)
        if before.shape != now[name].shape or not np.allclose(now[name], before, 0, slack, equal_nan=True):
            yield f"`{name.split('.', 2)[2]}` gives other values"

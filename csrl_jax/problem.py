"""A gymnax environment as the loop sees it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from gymnax.environments import spaces
from gymnax.environments.environment import Environment
from jax import Array

from csrl_jax.errors import InputError
from csrl_jax.experience import Shapes
from csrl_jax.restriction_sets import Restrictions
from csrl_jax.rules import View

WRAPPER_ADVICE = (
    'The environment\'s `step` must give the observation before any reset as info["final_observation"]. '
    "A wrapper that changes observations must change that one too, or use `scale_observation` instead."
)


class Outcome(NamedTuple):
    """What a step led to. `view` holds the true next observation, never that of a reset."""

    view: View
    reward: Array
    terminated: Array
    last: Array


def _default_key(key: Array) -> Array:
    """A key of JAX's default kind, the only one that all of `jax.random` accepts."""
    return jax.random.wrap_key_data(jax.random.bits(key, (2,), jnp.uint32), impl="threefry2x32")


def _cast(tree: Any, like: Any) -> Any:
    return jax.tree.map(lambda x, spec: jnp.asarray(x).astype(spec.dtype), tree, like)


@dataclass(frozen=True, eq=False)
class Problem:
    """An environment with its parameters, and how learners perceive it.

    Attributes:
        scale_observation: applied to what learners see. Rules see raw observations.
        shape_reward: applied to the rewards that learners and the selector see.
        policy_value: the exact value of a greedy policy `obs -> action`, where it can be computed.
    """

    env: Any
    params: Any
    scale_observation: Callable[[Any], Any] | None = None
    shape_reward: Callable[[Array], Array] | None = None
    policy_value: Callable[[Callable[[Any], Array]], Array] | None = None

    @cached_property
    def num_actions(self) -> int:
        space = self.env.action_space(self.params)
        if not isinstance(space, spaces.Discrete):
            raise InputError(
                f"CSRL needs discrete actions, but the action space is a {type(space).__name__}."
            )
        return int(space.n)

    @cached_property
    def wrapped(self) -> bool:
        """Whether `step` or `reset` does more than gymnax's own, so that it must be called."""
        kind = type(self.env)
        return any(getattr(kind, name, None) is not getattr(Environment, name) for name in ("step", "reset"))

    @cached_property
    def _spec(self) -> tuple[Any, Any]:
        """The types of `(obs, state)` after a step. A reset's can be narrower, such as a Python 0."""

        def first_step(key: Array) -> tuple[Any, Any]:
            _, state = self.env.reset(key, self.params)
            return self._step(key, state, jnp.int32(0)).view[:2]

        specs = jax.eval_shape(first_step, jax.random.key(0))
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), specs)

    def _step(self, key: Array, state: Any, action: Array) -> Outcome:
        if self.wrapped:
            obs, state, reward, terminated, truncated, info = self.env.step(key, state, action, self.params)
            final = info.get("final_observation")
            if jax.tree.map(jnp.shape, final) != jax.tree.map(jnp.shape, obs):
                raise InputError(WRAPPER_ADVICE)
            obs = jax.tree.map(
                lambda a, b: jnp.where(jnp.logical_or(terminated, truncated), a, b), final, obs
            )
        else:  # `step` would also compute a reset, at every step
            obs, state, reward, terminated, info = self.env.step_env(key, state, action, self.params)
            truncated = self.env.is_truncated(state, self.params)
        terminated = jnp.asarray(terminated, bool).reshape(())
        last = terminated | jnp.asarray(truncated, bool).reshape(())
        return Outcome(
            View(obs, state, info), jnp.asarray(reward).astype(jnp.float32).reshape(()), terminated, last
        )

    def _key(self, key: Array) -> Array:
        """An environment that sets `any_key = True` is spared the default generator, which is slow."""
        return key if getattr(self.env, "any_key", False) and not self.wrapped else _default_key(key)

    def reset(self, key: Array) -> View:
        return View(*_cast(self.env.reset(self._key(key), self.params), self._spec))

    def step(self, key: Array, state: Any, action: Array) -> Outcome:
        outcome = self._step(self._key(key), state, action)
        obs, state = _cast(outcome.view[:2], self._spec)
        return outcome._replace(view=View(obs, state, outcome.view.info))

    def perceive(self, obs: Any) -> Any:
        return obs if self.scale_observation is None else self.scale_observation(obs)

    def shaped(self, reward: Array) -> Array:
        return reward if self.shape_reward is None else self.shape_reward(reward).astype(jnp.float32)

    def shapes(self, restrictions: Restrictions) -> Shapes:
        return Shapes(
            obs=jax.eval_shape(self.perceive, self._spec[0]),
            num_actions=self.num_actions,
            num_learners=len(restrictions),
            allowed=lambda obs: restrictions.at_observation(obs, self.num_actions),
        )

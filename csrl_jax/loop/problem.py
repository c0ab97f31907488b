"""An environment as the loop sees it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from chex import ArrayTree
from gymnax.environments import spaces
from gymnax.environments.environment import Environment
from jax import Array

from csrl_jax.base.errors import InputError, check_choice, check_number
from csrl_jax.base.spaces import fitting_encoder
from csrl_jax.base.user_code import as_returned_arrays, as_returned_number, definition, explained, guarded
from csrl_jax.learners.memory import Shapes
from csrl_jax.learners.protocol import Learner, is_shared
from csrl_jax.loop.adapters import Adapter
from csrl_jax.rules.rule import View
from csrl_jax.rules.sets import Restrictions

T = TypeVar("T")
WRAPPER_ADVICE = (
    'The environment\'s `step` must give the observation before any reset as info["final_observation"]. '
    "A wrapper that changes observations must change that one too, or use `scale_observation` instead."
)
_LABEL = "The environment"
_RETURNS = {
    "reset": ("obs", "state"),
    "reset_env": ("obs", "state"),
    "step": ("obs", "state", "reward", "terminated", "truncated", "info"),
    "step_env": ("obs", "state", "reward", "terminated", "info"),
}
_READERS = {
    "scale_observation": as_returned_arrays,
    "shape_reward": as_returned_number,
    "policy_value": as_returned_number,
}


class Outcome(NamedTuple):
    """What a step led to. `view` holds the true next observation, never that of a reset.

    If the problem `carries_over` and the episode has ended, the next starts at `restart` and `view.state`.
    """

    view: View
    reward: Array
    terminated: Array
    last: Array
    restart: ArrayTree | None = None


def _default_key(key: Array) -> Array:
    """A key of JAX's default kind, the only one that all of `jax.random` accepts."""
    return jax.random.wrap_key_data(jax.random.bits(key, (2,), jnp.uint32), impl="threefry2x32")


def _cast(tree: T, like: ArrayTree) -> T:
    return jax.tree.map(lambda x, spec: jnp.asarray(x).astype(spec.dtype), tree, like)


def _call(env: Environment, method: str, *arguments: object) -> tuple[Any, ...]:
    """The values that one of the environment's methods returns, if they are as many as gymnax's."""
    values, wanted = getattr(env, method)(*arguments), _RETURNS[method]
    if not isinstance(values, tuple | list) or len(values) != len(wanted):
        count = len(values) if isinstance(values, tuple | list) else int(values is not None)
        raise InputError(
            f"The environment's {definition(getattr(env, method))} must return {len(wanted)} values, "
            f"({', '.join(wanted)}), not {count}."
        )
    return tuple(values)


@dataclass(frozen=True, eq=False)
class Problem:
    """An environment with its parameters, and how learners perceive it.

    Attributes:
        scale_observation: applied to what learners see. Rules see raw observations.
        shape_reward: applied to the rewards that learners and the selector see.
        policy_value: the exact value of a greedy policy `obs -> action`, where it can be computed.
    """

    env: Environment
    params: Any
    scale_observation: Callable[[ArrayTree], ArrayTree] | None = None
    shape_reward: Callable[[Array], Array] | None = None
    policy_value: Callable[[Callable[..., Array]], Array] | None = None

    def __post_init__(self) -> None:
        if isinstance(self.env, Adapter) and self.scale_observation is None:
            object.__setattr__(self, "scale_observation", self.env.scale)
        for name, read in _READERS.items():
            if (function := getattr(self, name)) is not None:
                object.__setattr__(self, name, guarded(name, function, read))

    @cached_property
    def num_actions(self) -> int:
        with explained(_LABEL):
            space = self.env.action_space(self.params)
        if not isinstance(space, spaces.Discrete):
            raise InputError(
                f"CSRL needs discrete actions, but the action space is a {type(space).__name__}."
            )
        return int(space.n)

    @property
    def observation_space(self) -> object:
        """None if the environment declares none."""
        try:
            return self.env.observation_space(self.params)
        except (AttributeError, NotImplementedError):
            return None

    @cached_property
    def wrapped(self) -> bool:
        """Whether `step` or `reset` does more than gymnax's own, so that it must be called."""
        if isinstance(self.env, Adapter):
            return False
        methods = (
            (getattr(type(self.env), name, None), getattr(Environment, name)) for name in ("step", "reset")
        )
        return any(own is not usual and not getattr(own, "only_faster", False) for own, usual in methods)

    @cached_property
    def carries_over(self) -> bool:
        """Whether episodes start at the reset inside a wrapper's `step`, which keeps its statistics."""
        return self.wrapped and vars(self.env).get("_env") is not None

    @cached_property
    def spec(self) -> tuple[Any, Any]:
        """The types of `(obs, state)` after a step. A reset's can be narrower, such as a Python 0."""

        def first_step(key: Array) -> tuple[Any, Any]:
            start = self._reset(key)
            after = self._step(key, start[1], jnp.int32(0)).view[:2]
            for name, a, b in zip(("observation", "state"), start, after, strict=True):
                a, b = (str(jax.tree.structure(x)) for x in (a, b))
                if a != b:
                    raise InputError(f"The environment's {name} is {a} after a reset, but {b} after a step.")
            return after

        try:
            with explained(_LABEL):
                specs = jax.eval_shape(first_step, jax.eval_shape(jax.random.key, 0))
        except InputError:
            self._check_core()
            raise
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), specs)

    def _check_core(self) -> None:
        """Find a wrong number of values under gymnax's `step` and wrappers, which fail to unpack them."""
        core = self.env
        while (inner := vars(core).get("_env")) is not None:
            core = inner

        def first_step(key: Array) -> None:
            _, state = _call(core, "reset_env", key, self.params)
            _call(core, "step_env", key, state, jnp.int32(0), self.params)

        try:
            jax.eval_shape(first_step, jax.random.key(0))
        except InputError as error:
            raise error from None
        except Exception:  # it is the failure that is already being reported
            return

    def _reset(self, key: Array) -> tuple[Any, ...]:
        with explained(_LABEL):
            return _call(self.env, "reset", key, self.params)

    def _step(self, key: Array, state: ArrayTree, action: Array) -> Outcome:
        env = self.env  # gymnax's `step` also computes a reset
        method = "step" if self.wrapped or isinstance(env, Adapter) else "step_env"
        with explained(_LABEL):
            obs, state, reward, terminated, *rest, info = _call(env, method, key, state, action, self.params)
            truncated = rest[0] if rest else env.is_truncated(state, self.params)
        read = partial(as_returned_number, getattr(env, method))
        reward, terminated = read(reward), read(terminated, bool)
        last = terminated | read(truncated, bool)
        restart = obs if self.carries_over else None
        if self.wrapped:
            final = info.get("final_observation") if hasattr(info, "get") else None
            if jax.tree.map(jnp.shape, final) != jax.tree.map(jnp.shape, obs):
                raise InputError(WRAPPER_ADVICE)
            obs = jax.tree.map(lambda a, b: jnp.where(last, a, b), final, obs)
        return Outcome(View(obs, state, info), reward, terminated, last, restart)

    def _key(self, key: Array) -> Array:
        """An environment that sets `any_key = True` is spared the default generator, which is slow."""
        return key if getattr(self.env, "any_key", False) and not self.wrapped else _default_key(key)

    def reset(self, key: Array) -> View:
        spec = self.spec
        return View(*_cast(self._reset(self._key(key)), spec))

    def step(self, key: Array, state: ArrayTree, action: Array) -> Outcome:
        outcome = self._step(self._key(key), state, action)
        obs, state = _cast(outcome.view[:2], self.spec)
        restart = _cast(outcome.restart, self.spec[0]) if self.carries_over else None
        return outcome._replace(view=View(obs, state, outcome.view.info), restart=restart)

    def true_view(self, key: Array, state: ArrayTree, action: Array, outcome: Outcome) -> View:
        """The view of what `step` gave. If a wrapper's reset hid the state, a longer time limit shows it."""
        if not (self.wrapped and is_dataclass(self.params)):
            return outcome.view
        params: Any = self.params
        longer = replace(self, params=replace(params, max_steps_in_episode=params.max_steps_in_episode + 1))

        def again() -> ArrayTree:
            return _cast(longer._step(self._key(key), state, action).view.state, self.spec[1])

        hidden = outcome.last & ~outcome.terminated
        return outcome.view._replace(state=jax.lax.cond(hidden, again, lambda: outcome.view.state))

    def seen_by(self, learner: Learner) -> "Problem":
        """The default networks see a numbered state one-hot, since its number says nothing of it."""
        if self.scale_observation is not None or not learner.traits.one_hot:
            return self
        encoder = fitting_encoder(self.observation_space, self.spec[0], is_shared(learner))
        return self if encoder is None else replace(self, scale_observation=encoder)

    def changed(self, changes: Mapping[str, object]) -> "Problem":
        """With some of the environment's parameters replaced."""
        if not changes:
            return self
        if not is_dataclass(self.params) or isinstance(self.env, Adapter):
            raise InputError("A grid can vary only the parameters of a gymnax environment.")
        if self.policy_value is not None:
            raise InputError("`policy_value` is for one environment, so a grid cannot vary its parameters.")
        params: Any = self.params
        for name, value in changes.items():
            check_choice("parameter of the environment", name, [field.name for field in fields(params)])
            if isinstance(getattr(params, name), int | float):
                check_number(f"env_params.{name}", 1 * value if isinstance(value, bool) else value)
        other = replace(self, params=replace(params, **changes))
        if (other.spec[0], other.num_actions) != (self.spec[0], self.num_actions):
            raise InputError(f"With {dict(changes)}, the environment has other observations or actions.")
        return other

    def perceive(self, obs: ArrayTree) -> ArrayTree:
        return obs if self.scale_observation is None else self.scale_observation(obs)

    def shaped(self, reward: Array) -> Array:
        return reward if self.shape_reward is None else self.shape_reward(reward)

    def shapes(self, restrictions: Restrictions) -> Shapes:
        return Shapes(
            obs=jax.eval_shape(self.perceive, self.spec[0]),
            num_actions=self.num_actions,
            num_learners=len(restrictions),
            allowed=lambda obs: restrictions.at_observation(obs, self.num_actions),
            evidence=restrictions.evidence,
        )

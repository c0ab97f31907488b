"""Jumanji's and pgx's environments as the loop sees them. Neither library is imported here.

Observations and states stay the library's own, so rules and policies read what its user already has.
"""

import copy
import math
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from chex import ArrayTree
from gymnax.environments import spaces
from gymnax.environments.environment import EnvParams
from jax import Array

from csrl_jax.base.errors import InputError
from csrl_jax.base.user_code import explained
from csrl_jax.rules.rule import Rule, View, all_of
from csrl_jax.rules.sets import Restrictions

MOST_ACTIONS = 10_000
"""An action of several parts is served as one number, up to this many combinations."""
_NO_LIMIT = 2**31 - 1
_LEGAL = "The environment's legal actions."
Step = tuple[ArrayTree, ArrayTree, Array, Array, Array, dict[str, Array]]


def _is_a(thing: object, module: str, name: str) -> bool:
    """Nothing can be of a class whose module was never imported."""
    return isinstance(thing, getattr(sys.modules.get(module), name, ()))


class Adapter:
    """Has gymnax's `reset` and `step`, but its `step` never resets.

    Attributes:
        source: the library's environment.
        states: how many there are, if the observation is a state's number.
        legal: its mask of legal actions, if it has one.
        scale: what learners see of an observation, unless the user gives a `scale_observation`.
    """

    source: Any
    name: str
    default_params: EnvParams
    num_actions: int
    states: int | None = None
    legal: Rule | None = None
    scale: Callable[[Any], ArrayTree] | None = None

    def action_space(self, params: EnvParams) -> spaces.Discrete:
        return spaces.Discrete(self.num_actions)

    def observation_space(self, params: EnvParams) -> spaces.Discrete | None:
        return spaces.Discrete(self.states) if self.states else None


class Pgx(Adapter):
    def __init__(self, env: Any):
        self.source, self.name, self.version = env, f"pgx/{env.id}", env.version
        if env.num_players != 1:
            raise InputError(
                f"{self.name} is a game for {env.num_players} players, and CSRL learns for one. To play "
                "against a fixed opponent, write an environment whose step also makes the opponent's move."
            )
        self._timed = env.id == "minatar-freeway"  # only its clock ends it, which pgx calls a termination
        self.default_params = EnvParams(2501 if self._timed else _NO_LIMIT)
        self.num_actions = jax.eval_shape(self.reset, jax.random.key(0), None)[1].legal_action_mask.size
        self.legal = Rule(
            lambda view: view.state.legal_action_mask, reads=frozenset({"state"}), description=_LEGAL
        )

    def reset(self, key: Array, params: EnvParams) -> tuple[ArrayTree, ArrayTree]:
        state = self.source.init(jax.random.key_data(key))
        return state.observation, state

    def step(self, key: Array, state: ArrayTree, action: Array, params: EnvParams) -> Step:
        after = self.source.step(state, action, jax.random.key_data(key))
        terminated, truncated = after.terminated & (not self._timed), after.truncated | after.terminated
        return after.observation, after, after.rewards[0], terminated, truncated, {}


class Jumanji(Adapter):
    def __init__(self, env: Any):
        self.source, self.name = _rebuilt(env), f"jumanji/{type(env.unwrapped).__name__}"
        self._sizes = self._action_sizes()
        self.num_actions = math.prod(self._sizes)
        if _is_a(env.observation_spec, "jumanji.specs", "DiscreteArray"):
            self.states = env.observation_spec.num_values
        limit = int(vars(env.unwrapped).get("time_limit") or 0)
        self._longer: Any = limit and _rebuilt(env, time_limit=limit + 1)
        self.default_params = EnvParams(limit or _NO_LIMIT)
        example = jax.eval_shape(self.reset, jax.random.key(0), None)[0]
        if limit and "step_count" in getattr(example, "_fields", ()):  # or it would drown the other inputs
            self.scale = lambda obs: obs._replace(step_count=jnp.float32(obs.step_count) / limit)
        if (mask := _part(example, "action_mask")) is not None:
            if [n for n in mask.shape if n > 1] != [n for n in self._sizes if n > 1]:
                raise InputError(
                    f"{self.name} has an `action_mask` of shape {mask.shape}. CSRL needs an entry for each "
                    f"whole action, in the shape {self._sizes}."
                )
            self.legal = Rule(_legal, description=_LEGAL)

    def _action_sizes(self) -> tuple[int, ...]:
        spec = self.source.action_spec
        if (agents := getattr(self.source, "num_agents", 1)) != 1:
            raise InputError(f"{self.name} has {agents} agents, and CSRL learns for one.")
        if not hasattr(spec, "num_values"):
            raise InputError(
                f"CSRL needs discrete actions, as a DiscreteArray or MultiDiscreteArray, but {self.name} has "
                f"a {type(spec).__name__} of {spec.dtype}{list(spec.shape)}."
            )
        sizes = tuple(np.ravel(spec.num_values).tolist())
        if len(sizes) > 1 and math.prod(sizes) > MOST_ACTIONS:
            raise InputError(
                f"An action of {self.name} has {len(sizes)} parts, with {math.prod(sizes):,} combinations. "
                f"CSRL learns a value for each, and takes at most {MOST_ACTIONS:,}."
            )
        return sizes

    def reset(self, key: Array, params: EnvParams) -> tuple[ArrayTree, ArrayTree]:
        state, timestep = self.source.reset(jax.random.key_data(key))
        return timestep.observation, state

    def step(self, key: Array, state: ArrayTree, action: Array, params: EnvParams) -> Step:
        spec = self.source.action_spec
        parts = jnp.stack(jnp.unravel_index(action, self._sizes)).reshape(spec.shape).astype(spec.dtype)
        after, timestep = self.source.step(state, parts)
        terminated = timestep.last() & jnp.all(timestep.discount == 0)

        def regardless() -> Array:
            """Whether it would have ended with more time, or was paid for the end of its time."""
            other = self._longer.step(state, parts)[1]
            return other.last() | jnp.any(other.reward != timestep.reward)

        if self._longer:  # most environments call their time limit a termination
            terminated = jax.lax.cond(terminated, regardless, lambda: jnp.bool(False))
        return timestep.observation, after, timestep.reward, terminated, timestep.last(), timestep.extras


def _part(obs: object, name: str) -> Any:
    return obs.get(name) if isinstance(obs, dict) else getattr(obs, name, None)


def _legal(view: View) -> Array:
    """A trapped snake has no legal action, and yet must make one more move to end its episode."""
    mask = jnp.ravel(_part(view.obs, "action_mask")).astype(bool)
    return mask | ~mask.any()


def _rebuilt(env: Any, **changes: int) -> Any:
    """A copy with `changes` at its core, and no automatic reset, which would hide the last observation."""
    if _is_a(env, "jumanji.wrappers", "VmapWrapper"):
        raise InputError("Leave out Jumanji's Vmap wrappers. `parallel` plays many episodes at once.")
    if _is_a(env, "jumanji.wrappers", "AutoResetWrapper"):
        return _rebuilt(env._env, **changes)
    inner, own = vars(env).get("_env"), copy.copy(env)
    vars(own).update(changes if inner is None else {"_env": _rebuilt(inner, **changes)})
    return own


def is_foreign(env: object) -> bool:
    return _is_a(env, "jumanji.env", "Environment") or _is_a(env, "pgx.core", "Env")


def adapted(env: Any, params: object = None) -> tuple[Any, Any]:
    """`(env, params)` for a `Problem`, from an environment of any of the three libraries."""
    with explained("The environment"):
        if is_foreign(env):
            env = Pgx(env) if _is_a(env, "pgx.core", "Env") else Jumanji(env)
    if not hasattr(env, "default_params"):
        raise InputError(
            f"`env` must be a gymnax environment, or one of Jumanji or pgx, not {type(env).__name__}. "
            "For others, use Agent."
        )
    if isinstance(env, Adapter) and params is not None:
        raise InputError(f"{env.name} has no parameters. Give its settings when you make it.")
    return env, env.default_params if params is None else params


def with_legal(rules: Restrictions, env: object) -> Restrictions:
    """`rules`, whose hard mask also forbids what the environment does."""
    if not isinstance(env, Adapter) or env.legal is None:
        return rules
    return replace(rules, hard=env.legal if rules.hard is None else all_of(rules.hard, env.legal))

"""The task: Gymnasium's discrete LunarLander-v3 as a gymnax environment."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from gymnax.environments import environment, spaces

from envs_jax.lander import branching, lockstep, physics, world
from envs_jax.lander.batching import scalar_kernel, where_needed
from envs_jax.lander.vector import Scalar, Vec, rotation, select

NOTHING, LEFT_ENGINE, MAIN_ENGINE, RIGHT_ENGINE = range(4)

_Outcome = tuple[jax.Array, physics.Craft, jax.Array, jax.Array]  # obs, craft, reward, terminated


@struct.dataclass
class LanderState(environment.EnvState):
    craft: physics.Craft
    terrain: jax.Array  # float[11], the heights of evenly spaced vertices.


@struct.dataclass
class LanderParams(environment.EnvParams):
    max_steps_in_episode: int = 1000
    gravity: float = -10.0


class LunarLander(environment.Environment[LanderState, LanderParams]):
    """Land on the pad. `reset_env` and `step_env` draw the noise; `start` and `transition` take it."""

    version = 0
    any_key = True
    """It works with keys of any generator, so a trainer need not convert its own to the default kind."""

    @property
    def default_params(self) -> LanderParams:
        return LanderParams()

    @property
    def name(self) -> str:
        return "LunarLander-v0"

    @property
    def num_actions(self) -> int:
        return 4

    @functools.partial(jax.jit, static_argnames="self")
    def step(
        self, key: jax.Array, state: LanderState, action: Scalar, params: LanderParams | None = None
    ) -> tuple[jax.Array, LanderState, jax.Array, jax.Array, jax.Array, dict[str, jax.Array]]:
        """As gymnax's `step`, but a reset is computed only when an episode has ended."""
        params = self.default_params if params is None else params

        def restart(key: jax.Array, gravity: Scalar) -> tuple[jax.Array, LanderState]:
            return self.reset_env(jax.random.fold_in(key, 1), LanderParams(gravity=gravity))

        last, state, reward, terminated, _ = self.step_env(key, state, action, params)
        truncated = self.is_truncated(state, params)
        obs, state = where_needed(restart)(terminated | truncated, (last, state), key, params.gravity)
        obs, state = jax.lax.stop_gradient((obs, state))
        info = {"terminated": terminated, "truncated": truncated, "final_observation": last}
        return obs, state, reward, terminated, truncated, info

    step.only_faster = True  # type: ignore[attr-defined]  # so a trainer may call `step_env` in its place

    def reset_env(self, key: jax.Array, params: LanderParams) -> tuple[jax.Array, LanderState]:
        draws = _uniform(key, 9)
        return self.start(heights=draws[:7], push=2 * draws[7:] - 1, params=params)

    def step_env(
        self, key: jax.Array, state: LanderState, action: Scalar, params: LanderParams
    ) -> tuple[jax.Array, LanderState, jax.Array, jax.Array, dict[str, jax.Array]]:
        return self.transition(state, action, 2 * _uniform(key, 2) - 1, params)

    def start(
        self, *, heights: jax.Array, push: jax.Array, params: LanderParams
    ) -> tuple[jax.Array, LanderState]:
        """Begin an episode.

        heights: float[7] in [0, 1], Gymnasium's terrain draws 0-2 and 8-11. The pad replaces the other five.
        push: float[2] in [-1, 1], the initial force as a fraction of the largest.
        """
        raw = jnp.float32(heights) * (world.HEIGHT / 2)
        pad = jnp.full(5, world.PAD_HEIGHT, jnp.float32)
        wrapped = jnp.concatenate([raw[6:], raw[:3], pad, raw[3:]])
        terrain = 0.33 * (wrapped[:-2] + wrapped[1:-1] + wrapped[2:])
        craft = _launch(Vec(push[0], push[1]), params.gravity)
        state = LanderState(time=jnp.int32(0), craft=craft, terrain=terrain)
        return self.get_obs(state), state

    def transition(
        self, state: LanderState, action: Scalar, dispersion: jax.Array, params: LanderParams
    ) -> tuple[jax.Array, LanderState, jax.Array, jax.Array, dict[str, jax.Array]]:
        """Take one step. dispersion: float[2] in [-1, 1], the engine's scatter along and across the hull."""
        obs, craft, reward, terminated = _transition(
            state.craft,
            state.terrain,
            jnp.int32(action),
            jnp.float32(dispersion),
            jnp.float32(params.gravity),
        )
        return (
            obs,
            LanderState(time=state.time + 1, craft=craft, terrain=state.terrain),
            reward,
            terminated,
            {},
        )

    def get_obs(self, state: LanderState, params: object = None, key: jax.Array | None = None) -> jax.Array:
        """Return float[8]: x, y, their rates, the angle, its rate, and the two legs' contact flags."""
        return jnp.stack(_readings(state.craft))

    def is_terminated(self, state: LanderState, params: LanderParams) -> jax.Array:
        return _lost(state.craft) | state.craft.asleep

    def action_space(self, params: LanderParams | None = None) -> spaces.Discrete:
        return spaces.Discrete(self.num_actions)

    def observation_space(self, params: LanderParams | None = None) -> spaces.Box:
        high = np.array([2.5, 2.5, 10, 10, 2 * math.pi, 10, 1, 1], np.float32)
        low = np.concatenate([-high[:6], np.zeros(2, np.float32)])
        return spaces.Box(low, high, (8,), jnp.float32)


def make(*, gravity: float = -10.0) -> tuple[LunarLander, LanderParams]:
    """Return the environment and its parameters."""
    if not -12 < gravity < 0:
        raise ValueError(f"gravity must be between -12 and 0, exclusive, not {gravity}.")
    return LunarLander(), LanderParams(gravity=float(gravity))


def _uniform(key: jax.Array, count: int) -> jax.Array:
    """Return float[count] in (0, 1), of 16 bits each, which halves the cost of hashing."""
    words = jax.random.bits(key, ((count + 1) // 2,), jnp.uint32)
    halves = jnp.concatenate([words >> 16, words & 0xFFFF])[:count]
    return (jnp.float32(halves) + 0.5) / (1 << 16)


def _launch(push: Vec, gravity: Scalar) -> physics.Craft:
    """Return the craft after the idle step with which Gymnasium's reset ends.

    Gymnasium creates the legs away from their joints, and that step drags them into place. Its outcome is a
    low-order polynomial in the push to within 1e-5, so a reset needs no solver. The coefficients are
    measured from Box2D.
    """
    fall = gravity * world.DT
    tilt = 0.000007 - 0.009250 * push.x
    bend = 0.000031 * push.x**2
    openings = 0.491889 - 0.002746 * push.x - bend, 0.492163 + 0.002750 * push.x - bend
    rise = 4.033161 * push.y
    kicks = [Vec(3.706773 * push.x, rise - side * 0.291139 * push.x) for side in world.LEG_SIDES]
    return physics.airborne(
        pivot=Vec(0.079827 * push.x, 13.339467 + 0.080663 * push.y + fall * world.DT),
        angles=(tilt, tilt + openings[0], tilt - openings[1]),
        velocities=tuple(v + Vec(0, fall) for v in [Vec(4.042799 * push.x, rise), *kicks]),
        spins=(-0.457877 * push.x,) * 3,
        # Box2D starts the next step from the pull that the pivot gave each leg, which loads its motor.
        torques=(-0.0013 + 0.0208 * push.x + 0.2513 * push.y, -0.0005 - 0.0203 * push.x + 0.2537 * push.y),
    )


def _forces(craft: physics.Craft, action: Scalar, dispersion: jax.Array, gravity: Scalar) -> dict[str, Any]:
    thrust, nozzle = _engine(action, craft.angles[0], Vec(dispersion[0], dispersion[1]))
    return {"thrust": thrust, "nozzle": nozzle, "gravity": gravity}


def _outcome(before: physics.Craft, action: Scalar, craft: physics.Craft) -> _Outcome:
    fuel = jnp.where(action == MAIN_ENGINE, 0.3, jnp.where(action == NOTHING, 0.0, 0.03))
    reward = _shaping(craft) - _shaping(before) - fuel
    reward = jnp.where(craft.asleep, 100, jnp.where(_lost(craft), -100, reward))
    return jnp.stack(_readings(craft)), craft, reward, _lost(craft) | craft.asleep


def _fly(before: physics.Craft, terrain: jax.Array, action: Scalar, *rest: Any) -> _Outcome:
    return _outcome(before, action, branching.advance(before, terrain, **_forces(before, action, *rest)))


def _fly_aloft(
    before: physics.Craft, terrain: jax.Array, action: Scalar, *rest: Any
) -> tuple[Scalar, _Outcome]:
    craft, low = branching.advance_aloft(before, terrain, **_forces(before, action, *rest))
    return low, _outcome(before, action, craft)


def _fly_in_lockstep(before: physics.Craft, terrain: jax.Array, action: Scalar, *rest: Any) -> _Outcome:
    return _outcome(before, action, lockstep.advance(before, terrain, **_forces(before, action, *rest)))


_transition = scalar_kernel(_fly, shortcut=_fly_aloft, lockstep=_fly_in_lockstep)


def _engine(action: Scalar, angle: Scalar, dispersion: Vec) -> tuple[Vec, Vec]:
    """Return the engine's impulse and where it acts, relative to the pivot."""
    turn = rotation(angle)
    down, left = Vec(turn.y, -turn.x), Vec(-turn.x, -turn.y)
    main = (down * (4 + 2 * dispersion.x) + left * dispersion.y) * world.PIXEL
    away = jnp.where(action == LEFT_ENGINE, -12, 12)
    side = (down * dispersion.x + left * (3 * dispersion.y + away)) * world.PIXEL
    # The side engines' height is 17 in x and 14 in y, as in Gymnasium.
    mount = Vec(-17 * turn.y, 14 * turn.x) * world.PIXEL
    power = jnp.where(action == NOTHING, 0, 0.6)
    return select(action == MAIN_ENGINE, (main * -13, main), (side * -power, side + mount))


def _readings(craft: physics.Craft) -> list[Scalar]:
    half = Vec(world.WIDTH, world.HEIGHT) * 0.5
    per_step = jnp.where(craft.asleep, 0, world.DT)  # Box2D zeroes a sleeping body's velocity.
    return [
        craft.pivot.x / half.x,
        (craft.pivot.y - (world.PAD_HEIGHT + world.LEG_DROP)) / half.y,
        craft.velocities[0].x * half.x * per_step,
        craft.velocities[0].y * half.y * per_step,
        craft.angles[0],
        craft.spins[0] * 20 * per_step,
        *(jnp.float32(flag) for flag in craft.grounded),
    ]


def _shaping(craft: physics.Craft) -> Scalar:
    x, y, vx, vy, angle, _, right, left = _readings(craft)
    return 10 * (right + left) - 100 * (jnp.sqrt(x * x + y * y) + jnp.sqrt(vx * vx + vy * vy) + abs(angle))


def _lost(craft: physics.Craft) -> Scalar:
    return craft.crashed | (abs(craft.pivot.x) >= world.WIDTH / 2)

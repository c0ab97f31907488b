"""Draw an episode as a GIF."""

import math
import os
from collections.abc import Callable, Iterable

import jax
import numpy as np
from PIL import Image, ImageDraw

from envs_jax.lander import world
from envs_jax.lander.env import MAIN_ENGINE, NOTHING, RIGHT_ENGINE, LanderParams, LanderState, LunarLander
from envs_jax.lander.vector import Scalar, Vec

_STEPS_PER_FRAME = 2
_LAST_FRAME_MS = 1000
_SIZE = (round(world.WIDTH / world.PIXEL), round(world.HEIGHT / world.PIXEL))
_SKY, _GROUND, _HULL, _LEG, _LEG_DOWN = "#0b1026", "#c9c6bd", "#7f8fe8", "#aab4f0", "#4fd08a"
_FLAME, _FLAG, _TEXT = "#ff9a3c", "#f2d13d", "#ffffff"

_ENV = LunarLander()
_step = jax.jit(_ENV.step_env)


def save_gif(
    path: str | os.PathLike[str],
    policy: Callable[[jax.Array], Scalar],
    key: jax.Array,
    params: LanderParams | None = None,
) -> float:
    """Fly one episode, write it to `path` as a GIF that plays in real time, and return its return.

    policy: from one observation, float[8], to an action from 0 to 3.
    """
    params = params or _ENV.default_params
    reset_key, step_key = jax.random.split(key)
    obs, state = _ENV.reset(reset_key, params)
    total, frames = 0.0, [_draw(state, NOTHING, 0.0)]
    for time in range(1, params.max_steps_in_episode + 1):
        action = int(policy(obs))
        if action not in range(_ENV.num_actions):
            raise ValueError(f"The policy chose action {action}. The actions are 0, 1, 2 and 3.")
        obs, state, reward, terminated, _ = _step(jax.random.fold_in(step_key, time), state, action, params)
        total += float(reward)
        if terminated or time % _STEPS_PER_FRAME == 0:
            frames.append(_draw(state, action, total))
        if terminated:
            break
    durations = [round(1000 * world.DT * _STEPS_PER_FRAME)] * (len(frames) - 1) + [_LAST_FRAME_MS]
    frames[0].save(path, format="GIF", save_all=True, append_images=frames[1:], duration=durations, loop=0)
    return total


def _draw(state: LanderState, action: int, total: float) -> Image.Image:
    state = jax.device_get(state)
    craft = state.craft
    image = Image.new("P", _SIZE, _SKY)
    canvas = ImageDraw.Draw(image)

    def fill(points: Iterable[Vec], colour: str) -> None:
        pixels = [((p.x + world.WIDTH / 2) / world.PIXEL, (world.HEIGHT - p.y) / world.PIXEL) for p in points]
        canvas.polygon(pixels, fill=colour)

    def fill_on(body: int, points: Iterable[Vec], colour: str) -> None:
        turn = Vec(math.cos(craft.angles[body]), math.sin(craft.angles[body]))
        fill([craft.pivot + point.rotate(turn) for point in points], colour)

    xs = np.linspace(-world.WIDTH / 2, world.WIDTH / 2, len(state.terrain))
    fill([Vec(xs[0], 0), *map(Vec, xs, state.terrain), Vec(xs[-1], 0)], _GROUND)
    for x in (-world.EDGE_WIDTH, world.EDGE_WIDTH):
        foot = Vec(x, np.interp(x, xs, state.terrain))
        fill([foot, foot + Vec(0, 1.6)], _TEXT)
        fill([foot + Vec(0, 1.6), foot + Vec(0.8, 1.4), foot + Vec(0, 1.2)], _FLAG)

    if action == MAIN_ENGINE:
        fill_on(0, [Vec(-0.2, -0.3), Vec(0.2, -0.3), Vec(0, -1.3)], _FLAME)
    elif action != NOTHING:
        # The exhaust leaves on the side away from which the craft is pushed.
        side = -1 if action == RIGHT_ENGINE else 1
        fill_on(0, [Vec(side * 0.45, 0.35), Vec(side * 0.45, 0.55), Vec(side * 1.0, 0.45)], _FLAME)

    half = world.LEG_HALF_SIZE
    box = [Vec(half.x * x, half.y * y) for x, y in [(-1, -1), (1, -1), (1, 1), (-1, 1)]]
    for body, grounded in enumerate(craft.grounded, start=1):
        fill_on(body, [world.CENTRES[body] + corner for corner in box], _LEG_DOWN if grounded else _LEG)
    fill_on(0, world.HULL_OUTLINE, _HULL)
    canvas.text((10, 8), f"step {state.time}   return {total:.0f}", fill=_TEXT)
    return image

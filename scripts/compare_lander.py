"""Fly the same policies in our lunar lander and in Gymnasium's, and compare how they fare.

Episodes are paired: both sides get the same terrain, initial push, engine noise and random actions.
"""

import copy
import dataclasses
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

import gymnasium
import jax
import numpy as np
import typer
from rich.console import Console
from rich.table import Table

from csrl_jax.tasks import lander as lander_task
from envs_jax import lander
from envs_jax.lander.pilots import NUM_PILOTS, pilot_values

# Observations float[N, 8] to actions int[N].
Policy = Callable[[np.ndarray], np.ndarray]

RETURN_TOLERANCE = 10
LANDING_TOLERANCE = 0.05


@dataclasses.dataclass(frozen=True)
class Controller:
    """Steer toward a target velocity, and cut the engines on touchdown. Takes NumPy or JAX arrays."""

    aim: float = 0.0  # Where to land. The pad spans -0.2 to 0.2.
    sink: float = 0.08  # The speed of descent at touchdown.
    drift: float = 0.0  # Sideways speed added near the ground.
    legs: int = 1  # How many legs must be down before the engines stop.
    lean: float = 0.0  # The tilt to hold while one leg is down.

    def __call__(self, obs: Any) -> Any:
        xp = obs.__array_namespace__()
        x, y, vx, vy, angle, spin, right, left = (obs[..., i] for i in range(8))
        offset = x - self.aim
        target_vx = xp.clip(-0.7 * offset, -0.4, 0.4) + self.drift * (y < 0.25)
        target_vy = -self.sink - 0.5 * xp.maximum(y - 0.8 * abs(offset), 0)
        target_angle = xp.where(right != left, self.lean * (left - right), xp.clip(vx - target_vx, -0.4, 0.4))
        turn = target_angle - angle - 0.9 * spin
        steer = xp.where(turn > 0.06, 1, xp.where(turn < -0.06, 3, 0))
        action = xp.where(target_vy - vy > 0.4 * abs(turn), 2, steer)
        return xp.where(right + left >= self.legs, 0, action)


@dataclasses.dataclass
class Noisy:
    """Replace a share of a policy's actions with random ones."""

    policy: Policy
    share: float
    rng: np.random.Generator = dataclasses.field(default_factory=lambda: np.random.default_rng(0))

    def __call__(self, obs: np.ndarray) -> np.ndarray:
        slip = self.rng.random(len(obs)) < self.share
        return np.where(slip, self.rng.integers(4, size=len(obs)), self.policy(obs))


def pilot(number: int) -> Policy:
    values = jax.jit(lambda obs: pilot_values(number, obs))
    return lambda obs: np.asarray(values(obs)).argmax(-1)


POLICIES: dict[str, Policy] = {
    "random": Noisy(Controller(), 1.0),
    "controller": Controller(),
    "noisy": Noisy(Controller(), 0.15),
    "hard": Noisy(Controller(sink=0.3), 0.03),
    "sliding": Noisy(Controller(drift=0.3), 0.03),
    "off the pad": Controller(aim=0.5),
    "one leg": Noisy(Controller(sink=0.02, legs=2, lean=0.25), 0.03),
    **{f"p{number}": pilot(number) for number in range(NUM_PILOTS)},
}


def trained() -> Policy:
    """Train unrestricted Rainbow in our lander, with Figure 2's settings and seeds. Gives seed 0's policy."""
    run = lander_task.task().run(None, methods=["unconstrained"], episodes=1000, evaluate=100)
    print(run.summary())
    decide = jax.jit(jax.vmap(run.policy().decide))
    return lambda obs: np.asarray(decide(obs)[0])


class Episodes(NamedTuple):
    """Arrays of shape [N]. An episode has landed if it ended with the craft at rest."""

    returns: np.ndarray
    landed: np.ndarray
    lengths: np.ndarray


def gymnasium_draws(seed: int, steps: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the heights [7], push [2] and dispersions [steps, 2] that Gymnasium draws from a seed."""
    rng = np.random.default_rng(seed)
    heights = np.delete(rng.random(12), slice(3, 8))
    push, _idle_step, *dispersions = rng.uniform(-1, 1, (steps + 2, 2))
    return heights, push, np.array(dispersions)


def fly_box2d(policy: Policy, episodes: int) -> Episodes:
    envs = [gymnasium.make("LunarLander-v3", disable_env_checker=True) for _ in range(episodes)]
    obs = np.stack([env.reset(seed=seed)[0] for seed, env in enumerate(envs)])
    result = Episodes(np.zeros(episodes), np.zeros(episodes, bool), np.zeros(episodes, int))
    flying = np.ones(episodes, bool)
    while flying.any():
        actions = np.asarray(policy(obs))
        for i in np.flatnonzero(flying):
            obs[i], reward, terminated, truncated, _ = envs[i].step(int(actions[i]))
            result.returns[i] += float(reward)
            result.landed[i] = terminated and reward == 100
            result.lengths[i] += 1
            flying[i] = not (terminated or truncated)
    return result


_ENV, _PARAMS = lander.make()
start_batch = jax.jit(
    jax.vmap(
        lambda heights, push, params: _ENV.start(heights=heights, push=push, params=params), (0, 0, None)
    )
)
step_batch = jax.jit(jax.vmap(_ENV.transition, (0, 0, 0, None)))


def fly_ours(policy: Policy, episodes: int) -> Episodes:
    draws = [gymnasium_draws(seed, _PARAMS.max_steps_in_episode) for seed in range(episodes)]
    heights, pushes, dispersions = (np.stack(part) for part in zip(*draws, strict=True))
    obs, state = start_batch(heights, pushes, _PARAMS)
    result = Episodes(np.zeros(episodes), np.zeros(episodes, bool), np.zeros(episodes, int))
    flying = np.ones(episodes, bool)
    for noise in dispersions.swapaxes(0, 1):
        obs, state, *outcome, _ = step_batch(state, policy(np.asarray(obs)), noise, _PARAMS)
        reward, terminated = map(np.asarray, outcome)
        result.returns[flying] += reward[flying]
        result.landed[flying] = (terminated & (reward == 100))[flying]
        result.lengths[flying] += 1
        flying &= ~terminated
        if not flying.any():
            break
    return result


class Comparison(NamedTuple):
    ours: Episodes
    box2d: Episodes

    @property
    def return_gap(self) -> float:
        return float(np.mean(self.ours.returns - self.box2d.returns))

    @property
    def standard_error(self) -> float:
        gaps = self.ours.returns - self.box2d.returns
        return float(gaps.std(ddof=1) / np.sqrt(len(gaps)))

    @property
    def agrees(self) -> bool:
        return bool(
            abs(self.return_gap) < max(RETURN_TOLERANCE, 2 * self.standard_error)
            and abs(self.ours.landed.mean() - self.box2d.landed.mean()) < LANDING_TOLERANCE
        )


def compare(policy: Policy, episodes: int) -> Comparison:
    # Each side has its own copy of the policy, and so the same stream of random actions.
    return Comparison(fly_ours(copy.deepcopy(policy), episodes), fly_box2d(copy.deepcopy(policy), episodes))


def main(
    episodes: Annotated[int, typer.Option(min=2, help="Episodes per policy and simulator.")] = 1000,
    only: Annotated[list[str] | None, typer.Option(help="Fly only this policy. Can be repeated.")] = None,
    train: Annotated[bool, typer.Option("--train", help="Also train a policy in ours, and fly it.")] = False,
) -> None:
    """Print each policy's results as ours / Box2D's. Exit with 1 if any policy's disagree."""
    if unknown := set(only or ()) - set(POLICIES):
        raise typer.BadParameter(f"Unknown policies {sorted(unknown)}. Choose from: {', '.join(POLICIES)}.")
    results = {name: compare(POLICIES[name], episodes) for name in only or POLICIES}
    if train:
        results["trained"] = compare(trained(), episodes)
    table = Table("Policy", "Return", "Gap ± s.e.", "Landed %", "Steps", "Agree", box=None)
    table.title = f"Ours / Box2D, {episodes} episodes"
    for name, result in results.items():
        table.add_row(
            name,
            " / ".join(f"{side.returns.mean():.1f}" for side in result),
            f"{result.return_gap:+.1f} ± {result.standard_error:.1f}",
            " / ".join(f"{100 * side.landed.mean():.1f}" for side in result),
            " / ".join(f"{side.lengths.mean():.0f}" for side in result),
            "yes" if result.agrees else "NO",
        )
    Console().print(table)
    if not all(result.agrees for result in results.values()):
        raise typer.Exit(1)


if __name__ == "__main__":
    typer.run(main)

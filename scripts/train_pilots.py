"""Train the six lander pilots: snapshots of small Double DQNs, stopped at rising levels of skill."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import jax
import numpy as np
import typer
from scipy.optimize import linear_sum_assignment

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import csrl_jax as csrl
import envs_jax
from csrl_jax.loop.methods import make_settings
from csrl_jax.loop.problem import Problem
from csrl_jax.runner.program import Program
from envs_jax import _weights
from scripts.flags import run_script

SKILLS = np.array([-110, -50, 10, 70, 130, 190])
"""Each pilot is the snapshot whose mean greedy return is closest to one of these."""
SEEDS = (2000, 2001)
LEARNER = csrl.DoubleDQN(
    hidden=(32, 64),
    batch_size=64,
    replay_size=100_000,
    epsilon_decay=0.9999,
    value_scale=20.0,
    huber=1.0,
    train_every=16,
    updates=4,
    target_period=100,
)


def snapshots(episodes: int, every: int, trials: int) -> Iterator[tuple[float, Any]]:
    """Mean greedy returns, with the weights that earn them."""
    method = csrl.Method(learner=LEARNER, selector=csrl.UCB(), elimination=csrl.Elimination())
    runs = [make_settings(method, seed, None) for seed in SEEDS]
    program = Program(Problem(*envs_jax.make("LunarLander-v0")), csrl.restrictions(), runs[0], None)
    for settings in runs:
        state = program.join([program.start(settings)])
        for played in range(every, episodes + 1, every):
            state, _ = program.advance(settings, state, np.array([played, -1], np.int32), 2**30)
            weights = jax.tree.map(lambda x: np.array(x[0]), state.learners.states.params)
            yield float(program.evaluate(settings, state, trials)[0]), weights


def main(
    episodes: Annotated[int, typer.Option(min=60, help="Training episodes per seed.")] = 400,
    trials: Annotated[int, typer.Option(min=1, help="Episodes that measure each snapshot.")] = 60,
    out: Path = _weights.DIRECTORY / "pilots.npz",
) -> None:
    """Train the pilots and write their weights."""
    returns, weights = zip(*snapshots(episodes, 20, trials), strict=True)
    _, picked = linear_sum_assignment((SKILLS[:, None] - np.array(returns)) ** 2)
    print("Mean returns:", ", ".join(f"{returns[i]:.0f}" for i in picked))
    arrays = {
        f"{part}{layer}": np.stack([weights[i][f"Dense_{layer}"][part] for i in picked])
        for layer in range(3)
        for part in ("kernel", "bias")
    }
    _weights.save(out, arrays)


if __name__ == "__main__":
    run_script(main)

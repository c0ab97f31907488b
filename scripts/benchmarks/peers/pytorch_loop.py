"""K Double DQN learners in plain PyTorch, updated one after another on one core.

It acts, stores and updates as often as we do, with the same network and batch. Its
environment and rules cost nothing: transitions and masks are drawn in advance.
"""

import copy
import itertools
import time
from typing import Any

import torch
from torch import nn

from scripts.benchmarks import apart
from scripts.benchmarks.work import Sizes


class Learner:
    def __init__(self, sizes: Sizes):
        layers: list[nn.Module] = []
        for rows, columns in itertools.pairwise(sizes.widths):
            layers += [nn.Linear(rows, columns), nn.ReLU()]
        self.online = nn.Sequential(*layers[:-1])
        self.target = copy.deepcopy(self.online)
        self.optimizer = torch.optim.Adam(self.online.parameters(), 1e-3, fused=True)
        self.updates = 0

    def update(self, batch: list[torch.Tensor]) -> None:
        obs, action, reward, next_obs, allowed = batch
        with torch.no_grad():
            best = self.online(next_obs).masked_fill(~allowed, -torch.inf).argmax(1, keepdim=True)
            target = reward + 0.9 * self.target(next_obs).gather(1, best)
        loss = nn.functional.huber_loss(self.online(obs).gather(1, action), target)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        self.updates += 1
        if self.updates % 20 == 0:
            self.target.load_state_dict(self.online.state_dict())


def pace(shape: list[Any], seconds: float) -> dict[str, float]:
    """Updates and steps per second, after warming up. `shape` holds the fields of `Sizes`."""
    sizes = Sizes(*shape)
    torch.set_num_threads(1)
    size, learners = 10_000, [Learner(sizes) for _ in range(sizes.learners)]
    obs, next_obs = torch.randn(2, size, sizes.widths[0])
    action, allowed = torch.zeros(size, 1, dtype=torch.long), torch.rand(size, sizes.widths[-1]) < 0.7
    replay = (obs, action, torch.randn(size, 1), next_obs, allowed)

    def play(duration: float) -> float:
        steps, started = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - started) < duration:
            for _ in range(sizes.train_every):
                slot, steps = steps % size, steps + 1
                with torch.no_grad():
                    action[slot] = (
                        learners[0].online(obs[slot]).masked_fill(~allowed[slot], -torch.inf).argmax()
                    )
            for learner in learners:
                for _ in range(sizes.updates):
                    slots = torch.randint(size, (sizes.batch,))
                    learner.update([part[slots] for part in replay])
        return steps / elapsed

    play(seconds / 6)
    apart.start_together()
    rate = play(seconds)
    return {
        "compile_seconds": 0.0,
        "updates_per_second": rate * sizes.learners * sizes.updates / sizes.train_every,
        "steps_per_second": rate,
    }

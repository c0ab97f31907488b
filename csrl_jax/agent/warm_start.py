"""A screened log as what a cohort starts from: a learner that leans to the safe policies, and transitions."""

import hashlib
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from csrl_jax.agent.reader import Reader
from csrl_jax.agent.steps import Logged, StepResult
from csrl_jax.base.spaces import Categories
from csrl_jax.learners.auto.learner import AutoDQN
from csrl_jax.screening.screening import Screening
from csrl_jax.selection.randomised import Estimates, Randomised

_UPDATES = (2_000, 20_000)
"""The least and the most gradient steps on the log. Between them, there is one for every two rows."""


@dataclass(frozen=True)
class WarmStart:
    screening: Screening

    @property
    def digest(self) -> str:
        log = self.screening.log
        return hashlib.sha256(
            b"".join(x.tobytes() for x in (log.obs, log.action, log.reward, log.last))
        ).hexdigest()[:16]

    def learner(self, settings: AutoDQN) -> AutoDQN:
        """It explores only at epsilon's floor, and keeps the log in its replay for good."""

        def anchor(obs: Any) -> jax.Array:
            numbered = isinstance(obs, Categories)
            return self.screening.actions(obs.numbers[0].astype(jnp.int32) if numbered else obs)

        return replace(
            settings, anchor=anchor, logged=int((~self.screening.log.censored).sum()), epsilon_decay=0.0
        )

    def bursts(self, learner: Any) -> int:
        return int(np.clip(learner.logged / 2, *_UPDATES)) // learner.updates

    def transitions(self, reader: Reader) -> Logged:
        """A row with no next observation is left out, and the row before it ends the episode instead."""
        log, kept = self.screening.log, ~self.screening.log.censored
        before, after = (
            reader.read_rows(int(kept.sum()), {"obs": x[kept]}).observed for x in (log.obs, log.next_obs)
        )
        signals = np.stack([log.reward, log.terminated, log.last | np.roll(log.censored, -1)], axis=1)
        return Logged(
            before, log.step[kept], log.action[kept], StepResult(after, signals[kept].astype(np.float32))
        )

    def seeded(self, selector: Randomised, state: Estimates) -> Estimates:
        """A rule with too little data starts half a standard deviation below current practice."""
        screening, spread = self.screening, self.screening.log.returns.std()
        unknown = ~np.isfinite(screening.values + screening.errors)
        values = np.where(unknown, screening.practice - spread / 2, screening.values)
        errors = np.where(unknown, spread / 2, screening.errors)
        known = {"values": values, "errors": errors, "spread": spread, "practice": screening.practice}
        return selector.seeded(state, **{name: jnp.asarray(x, jnp.float32) for name, x in known.items()})

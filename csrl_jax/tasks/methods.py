"""The methods that Mu et al. (2022) compare, as configurations of the one loop."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeVar

from csrl_jax.learners.deep.dqn import DoubleDQN
from csrl_jax.learners.deep.rainbow import Rainbow
from csrl_jax.learners.protocol import Learner
from csrl_jax.loop.methods import BUILT_IN, Method
from csrl_jax.rules.sets import UNRESTRICTED
from csrl_jax.selection.ucb import UCB

TUNED_CSRL, TUNED_BASELINE = "csrl-tuned", "unconstrained-tuned"
PAPERS = {name: BUILT_IN[name] for name in ("csrl", "ssbas", "unconstrained")}
BONUSES = (1, 0.05, 3)
THRESHOLDS = (0.00125, 0.05, 0.25)

Point = Mapping[str, Any]
"""The settings that `scripts/tune.py` searches."""
Deep = TypeVar("Deep", DoubleDQN, Rainbow)


def compared(
    *, oracle: str | None, tuned: Mapping[str, Learner], tightest: str | None = None
) -> dict[str, Method]:
    """CSRL and its baselines. `tuned` has the learner of `TUNED_CSRL` or `TUNED_BASELINE`, or of both."""
    only = {TUNED_CSRL: None, TUNED_BASELINE: (UNRESTRICTED,)}
    return {
        **PAPERS,
        **{name: Method(only[name], learner=learner) for name, learner in tuned.items()},
        **({"oracle": Method(only=(oracle,))} if oracle else {}),
        **({"overconstrained": Method(only=(tightest,))} if tightest else {}),
    }


def bonus_name(method: str, c: float) -> str:
    return method if c == UCB().c else f"{method} c={c:g}"


def bonus_sweep() -> dict[str, Method]:
    """CSRL and SSBAS at each weight of the selector's bonus."""
    return {
        bonus_name(name, c): BUILT_IN[name] if c == UCB().c else replace(BUILT_IN[name], selector=UCB(c))
        for c in BONUSES
        for name in ("csrl", "ssbas")
    }


def with_fast_epsilon(learner: DoubleDQN) -> dict[str, Learner]:
    """The tuned baseline at sizes where no search was run: `U` gets the rules' fast decay of epsilon."""
    return {TUNED_BASELINE: replace(learner, unrestricted_epsilon_decay=learner.epsilon_decay)}


def configured(learner: Deep, point: Point) -> Deep:
    """`learner` at a point. Its bursts keep their length unless they would have to come within a step."""
    rate, settings = point["updates_per_step"], {k: v for k, v in point.items() if k != "updates_per_step"}
    updates = max(learner.updates, math.ceil(rate))
    return replace(
        learner,
        **settings,
        unrestricted_epsilon_decay=None,
        updates=updates,
        train_every=round(updates / rate),
    )

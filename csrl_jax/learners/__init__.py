"""The learners, and everything that a learner of your own needs."""

from csrl_jax.base.masks import masked_argmax, uniform_choice
from csrl_jax.learners.memory import Memory, Shapes, Transition
from csrl_jax.learners.protocol import Choice, Learner, Report, SharedLearner, Traits
from csrl_jax.learners.replay import Batch, Replay

__all__ = [
    "Batch",
    "Choice",
    "Learner",
    "Memory",
    "Replay",
    "Report",
    "Shapes",
    "SharedLearner",
    "Traits",
    "Transition",
    "masked_argmax",
    "uniform_choice",
]

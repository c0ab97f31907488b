"""`Education-v0`: teach a Deep Knowledge Tracing student, and the prerequisite graphs derived from it."""

from envs_jax.education.env import (
    NUM_SKILLS,
    SKILL_IDS,
    Education,
    EducationParams,
    EducationState,
    make,
    mastered,
    prerequisite_graphs,
)

__all__ = [
    "NUM_SKILLS",
    "SKILL_IDS",
    "Education",
    "EducationParams",
    "EducationState",
    "make",
    "mastered",
    "prerequisite_graphs",
]

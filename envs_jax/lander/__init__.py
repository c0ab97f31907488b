"""Gymnasium's discrete LunarLander-v3, in pure JAX."""

from envs_jax.lander.env import make
from envs_jax.lander.render import save_gif

__all__ = ["make", "save_gif"]

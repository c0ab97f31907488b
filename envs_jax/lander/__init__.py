"""Gymnasium's discrete LunarLander-v3, in pure JAX."""

from envs_jax.lander.env import make

__all__ = ["make"]

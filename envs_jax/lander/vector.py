"""Plane vectors held as two scalars, and helpers for pytrees of scalars."""

from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import struct

# A Python number, or an array with no axes of its own.
Scalar = Any


@struct.dataclass
class Vec:
    """A point or a direction. A unit vector also stands for the rotation that takes the x axis to it."""

    x: Scalar
    y: Scalar

    def __add__(self, other: Self) -> "Vec":
        return Vec(self.x + other.x, self.y + other.y)

    def __sub__(self, other: Self) -> "Vec":
        return Vec(self.x - other.x, self.y - other.y)

    def __mul__(self, factor: Scalar) -> "Vec":
        return Vec(self.x * factor, self.y * factor)

    def dot(self, other: Self) -> Scalar:
        return self.x * other.x + self.y * other.y

    def cross(self, other: Self) -> Scalar:
        return self.x * other.y - self.y * other.x

    def perp(self) -> "Vec":
        """Turn a quarter anticlockwise."""
        return Vec(-self.y, self.x)

    def rotate(self, rotation: Self) -> "Vec":
        return Vec(rotation.x * self.x - rotation.y * self.y, rotation.y * self.x + rotation.x * self.y)

    def unrotate(self, rotation: Self) -> "Vec":
        return Vec(rotation.dot(self), rotation.cross(self))


def rotation(angle: Scalar) -> Vec:
    """Return (cos, sin) from the half-angle tangent.

    XLA counts `sin` and `cos` as cheap and repeats them in every kernel that needs them. It computes a
    quotient once.
    """
    tangent = jnp.tan(angle / 2)
    square = tangent * tangent
    return Vec((1 - square) / (1 + square), 2 * tangent / (1 + square))


def select(condition: Scalar, if_true: Any, if_false: Any) -> Any:
    """`jnp.where` over two pytrees of scalars."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


def stack(*trees: Any) -> Any:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)


def take(tree: Any, index: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf[index], tree)


def clamp(value: Scalar, low: Scalar, high: Scalar) -> Scalar:
    return jnp.minimum(jnp.maximum(value, low), high)

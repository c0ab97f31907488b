"""Plane vectors held as two scalars, and helpers for pytrees of scalars."""

import math
from collections.abc import Callable
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
from flax import struct

T = TypeVar("T")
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
    """Return (cos, sin), from the [7/6] Pade approximant of the half angle's tangent.

    It is accurate to float32's rounding. XLA's own `sin` and `cos` are library calls, which it repeats in
    every expression that needs them.
    """
    half = angle / 2 - math.pi * jnp.round(angle / math.tau)
    square = half * half
    rise = half * (135135 + square * (-17325 + square * (378 - square)))
    run = 135135 + square * (-62370 + square * (3150 - 28 * square))
    norm = run * run + rise * rise
    return Vec((run * run - rise * rise) / norm, 2 * rise * run / norm)


def select(condition: Scalar, if_true: T, if_false: object) -> T:
    """`jnp.where` over two pytrees of scalars."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


def stack(*trees: object) -> Any:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)


def take(tree: T, index: Scalar) -> T:
    return jax.tree.map(lambda leaf: leaf[index], tree)


def table(tree: T) -> Callable[[Scalar], T]:
    """Return `take(tree, index)` as a function of the index, reading from one array of all the leaves.

    On a CPU, each turn of a loop copies a pointer to every array that the loop closes over.
    """
    leaves, structure = jax.tree.flatten(tree)
    stacked = jnp.stack(leaves)
    return lambda index: jax.tree.unflatten(structure, list(stacked[:, index]))


def minimum(a: Scalar, b: Scalar) -> Scalar:
    """One instruction on a CPU, where `jnp.minimum` takes several to look for NaNs."""
    return jnp.where(a < b, a, b)


def maximum(a: Scalar, b: Scalar) -> Scalar:
    return jnp.where(a > b, a, b)


def clamp(value: Scalar, low: Scalar, high: Scalar) -> Scalar:
    return minimum(maximum(value, low), high)

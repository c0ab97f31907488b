"""The mechanics of three bodies on one pivot, and the constraints that act on them.

The coordinates are the common centre of mass and the three angles, so the pivot holds by construction.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp

from envs_jax.lander import world
from envs_jax.lander.vector import Scalar, Vec, clamp

_BODIES = range(3)


class Motion(NamedTuple):
    """A velocity, a small displacement or an impulse: one linear part and three angular ones."""

    linear: Vec
    angular: tuple[Scalar, ...]

    def plus(self, other: "Motion", factor: Scalar) -> "Motion":
        return Motion(
            self.linear + other.linear * factor,
            tuple(a + b * factor for a, b in zip(self.angular, other.angular, strict=True)),
        )

    def dot(self, other: "Motion") -> Scalar:
        return self.linear.dot(other.linear) + _dot(self.angular, other.angular)


class Row(NamedTuple):
    """A direction at a point of a body: a unit impulse along it, and the motion that this impulse causes."""

    impulse: Motion
    response: Motion


class Joint(NamedTuple):
    """What one leg's joint tries to do: reach a rate of opening, with an impulse between two bounds.

    It falls short of `target` by `softness` times its impulse.
    """

    target: Scalar
    softness: Scalar
    low: Scalar
    high: Scalar


class Linkage(NamedTuple):
    """The craft in one pose. `arms` run from the pivot to the bodies' centres of mass."""

    arms: tuple[Vec, ...]
    inverse_inertia: tuple[tuple[Scalar, ...], ...]

    @classmethod
    def posed(cls, rotations: Sequence[Vec]) -> "Linkage":
        arms = tuple(centre.rotate(turn) for centre, turn in zip(world.CENTRES, rotations, strict=True))
        m, total = world.MASSES, world.TOTAL_MASS
        a, b, c = (
            world.INERTIAS[i] + m[i] * (1 - m[i] / total) * world.CENTRES[i].dot(world.CENTRES[i])
            for i in _BODIES
        )
        ab, ac, bc = (arms[i].dot(arms[j]) * (-m[i] * m[j] / total) for i, j in [(0, 1), (0, 2), (1, 2)])
        top = b * c - bc * bc, ac * bc - ab * c, ab * bc - ac * b
        cofactors = *top, a * c - ac * ac, ab * ac - a * bc, a * b - ab * ab
        determinant = _dot((a, ab, ac), top)
        xx, xy, xz, yy, yz, zz = (cofactor / determinant for cofactor in cofactors)
        return cls(arms, ((xx, xy, xz), (xy, yy, yz), (xz, yz, zz)))

    def respond(self, impulse: Motion) -> Motion:
        return Motion(
            impulse.linear * (1 / world.TOTAL_MASS),
            tuple(_dot(line, impulse.angular) for line in self.inverse_inertia),
        )

    def row(self, body: Scalar, *, point: Vec, direction: Vec) -> Row:
        torques = tuple(
            jnp.where(body == i, point.cross(direction), 0)
            - self.arms[i].cross(direction) * (world.MASSES[i] / world.TOTAL_MASS)
            for i in _BODIES
        )
        impulse = Motion(direction, torques)
        return Row(impulse, self.respond(impulse))

    def joint_response(self, leg: Scalar) -> tuple[Scalar, ...]:
        """Return the three spins caused by a unit impulse that opens one leg."""
        return tuple(opening(line, leg) for line in self.inverse_inertia)

    def project(self, linear: Sequence[Vec], angular: Sequence[Scalar]) -> Motion:
        """Return the motion nearest, by mass, to that of three loose bodies. It has their momentum."""
        mean = mass_average(linear)
        momenta = [
            world.INERTIAS[i] * angular[i] + world.MASSES[i] * self.arms[i].cross(linear[i] - mean)
            for i in _BODIES
        ]
        return Motion(mean, tuple(_dot(line, momenta) for line in self.inverse_inertia))

    def at_pivot(self, motion: Motion) -> Vec:
        swings = [arm.perp() * spin for arm, spin in zip(self.arms, motion.angular, strict=True)]
        return motion.linear - mass_average(swings)

    def at_centres(self, motion: Motion) -> tuple[Vec, ...]:
        pivot = self.at_pivot(motion)
        return tuple(pivot + arm.perp() * spin for arm, spin in zip(self.arms, motion.angular, strict=True))

    def turn_joint(self, motion: Motion, leg: Scalar, impulse: Scalar) -> Motion:
        response = self.joint_response(leg)
        return Motion(motion.linear, tuple(motion.angular[i] + response[i] * impulse for i in _BODIES))

    def relax_joint(self, motion: Motion, leg: Scalar, joint: Joint, torque: Scalar) -> tuple[Motion, Scalar]:
        """Solve one leg's joint alone. Return the motion and the joint's total impulse."""
        error = opening(motion.angular, leg) - joint.target + joint.softness * torque
        give = opening(self.joint_response(leg), leg) + joint.softness
        twist = _cancel(error, give, joint.low - torque, joint.high - torque)
        return self.turn_joint(motion, leg, twist), torque + twist

    def relax(
        self,
        motion: Motion,
        leg: Scalar,
        joint: Joint,
        row: Row,
        *,
        target: Scalar,
        softness: Scalar = 0,
        bounds: tuple[Scalar, Scalar],
        impulse: Scalar,
        torque: Scalar,
    ) -> tuple[Motion, Scalar, Scalar]:
        """Solve one contact row together with its leg's joint. Return the motion and both total impulses.

        Like the joint, the row falls short of `target` by `softness` times its impulse.

        A leg is 70 times lighter than the hull, so solving the two in turn takes hundreds of sweeps. The pair
        is a convex problem in two bounded unknowns, which three clamps solve exactly: the contact with the
        joint unbounded, the joint given that contact, and the contact given that joint.
        """
        row_error = row.impulse.dot(motion) - target + softness * impulse
        joint_error = opening(motion.angular, leg) - joint.target + joint.softness * torque
        row_give = row.impulse.dot(row.response) + softness
        joint_give = opening(self.joint_response(leg), leg) + joint.softness
        coupling = opening(row.response.angular, leg)
        row_range = bounds[0] - impulse, bounds[1] - impulse

        pair_error = joint_give * row_error - coupling * joint_error
        held = _cancel(pair_error, joint_give * row_give - coupling**2, *row_range)
        twist = _cancel(joint_error + coupling * held, joint_give, joint.low - torque, joint.high - torque)
        push = _cancel(row_error + coupling * twist, row_give, *row_range)
        return self.turn_joint(motion.plus(row.response, push), leg, twist), impulse + push, torque + twist


def _cancel(error: Scalar, give: Scalar, low: Scalar, high: Scalar) -> Scalar:
    """Return the impulse between two bounds that best cancels `error`, where a unit of it adds `give`.

    The division comes last because XLA stores a quotient. Anything cheaper it recomputes for every use.
    """
    return clamp(-error, low * give, high * give) / give


def opening(angular: Sequence[Scalar], leg: Scalar) -> Scalar:
    """Return a leg's opening from the three angles, or its rate from the three spins."""
    return jnp.where(leg == 0, angular[1] - angular[0], angular[0] - angular[2])


def mass_average(vectors: Sequence[Vec]) -> Vec:
    hull, right, left = (v * (m / world.TOTAL_MASS) for v, m in zip(vectors, world.MASSES, strict=True))
    return hull + right + left


def _dot(a: Sequence[Scalar], b: Sequence[Scalar]) -> Scalar:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]

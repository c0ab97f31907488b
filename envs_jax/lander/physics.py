"""One time step of the craft, in Box2D's order: solve velocities, move, correct positions, test for rest."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from envs_jax.lander import collision, world
from envs_jax.lander.linkage import Joint, Linkage, Motion, Row, mass_average, opening
from envs_jax.lander.vector import Scalar, Vec, minimum, rotation, select, table

_LEGS = range(2)
_FLIGHT_SWEEPS = 3
_MAX_SWEEPS = 12
_TOLERANCE = 5e-3  # On the sum of one sweep's changes to the impulses. The craft's weight is 1 per step.
_UNBOUNDED = 1e6
_ROUNDING = 1e-5

# Box2D's 180 sweeps leave a motor short of its speed, in proportion to the change in its impulse: by 0.4%
# in flight, and by so much under the hull's weight that the leg acts as a spring. With w the joint's rate per
# unit impulse (18 in flight, 0.5 on the ground), the ratio is w / (exp(180 w leg_inertia) - 1).
_SOFTNESS_IN_FLIGHT = 0.06
_SOFTNESS_ON_GROUND = 2.85
# Friction falls short in the same way, so a standing craft sways when nudged, and stays awake.
# Here w is 2 / total_mass, and in place of the leg's inertia stands its mass as felt at the foot, 0.017.
_SOFTNESS_OF_GRIP = 0.16

# Box2D takes 0.2 of a contact's overlap out of the leg alone, and the pivot then undoes about a third of it.
_EASING = 0.14


class Contacts(NamedTuple):
    """Points of the legs, relative to the pivot, and the ground's last impulses on them.

    Every leaf has shape [4]: two slots for the right leg, then two for the left.
    """

    bit: jax.Array  # Of the edge touched, or 0 for an empty slot.
    point: Vec
    normal: Vec
    support: jax.Array
    friction: jax.Array


class Craft(NamedTuple):
    """Tuples of three scalars are for the hull, the right leg and the left leg; of two, for the legs."""

    pivot: Vec
    angles: tuple[Scalar, ...]
    velocities: tuple[Vec, ...]
    spins: tuple[Scalar, ...]
    torques: tuple[Scalar, ...]  # The joints' last impulses, motor and limit together.
    contacts: Contacts  # Found at the end of one step, for use in the next.
    edges: tuple[Scalar, ...]  # The bits of the edges touched during the last step.
    grounded: tuple[Scalar, ...]  # As observed.
    hull_touching: Scalar
    crashed: Scalar
    rest_time: Scalar

    @property
    def asleep(self) -> Scalar:
        return self.rest_time >= world.SLEEP_TIME


def airborne(
    *,
    pivot: Vec,
    angles: tuple[Scalar, ...],
    velocities: tuple[Vec, ...],
    spins: tuple[Scalar, ...],
    torques: tuple[Scalar, ...],
) -> Craft:
    """Return a craft that touches nothing."""
    pivot, angles, velocities, spins, torques = jax.tree.map(
        jnp.float32, (pivot, angles, velocities, spins, torques)
    )
    no_edge, no = jnp.int32(0), jnp.bool_(False)
    return Craft(
        pivot,
        angles,
        velocities,
        spins,
        torques,
        _no_contacts(),
        edges=(no_edge, no_edge),
        grounded=(no, no),
        hull_touching=no,
        crashed=no,
        rest_time=jnp.float32(0),
    )


def advance(
    craft: Craft, terrain: jax.Array, *, thrust: Vec, nozzle: Vec, gravity: Scalar, aloft: bool
) -> tuple[Craft, Scalar]:
    """Apply the impulse `thrust` to the hull at `nozzle`, relative to the pivot, and let one step pass.

    Also return whether the ground can matter to this step. With `aloft` it is ignored, and nothing branches.
    """
    linkage = Linkage.posed([rotation(angle) for angle in craft.angles])
    velocity = linkage.project(craft.velocities, craft.spins)
    velocity = velocity.plus(linkage.row(0, point=nozzle, direction=thrust).response, 1)
    velocity = velocity._replace(linear=velocity.linear + Vec(0, gravity * world.DT))
    velocity, craft = _solve_velocity(linkage, velocity, craft, aloft)

    speed = jnp.sqrt(velocity.linear.dot(velocity.linear))
    velocity = velocity._replace(linear=velocity.linear * minimum(1, world.MAX_SPEED / speed))
    velocities = linkage.at_centres(velocity)
    still = functools.reduce(
        jnp.logical_and,
        [v.dot(v) <= world.SLEEP_SPEED**2 for v in velocities]
        + [abs(spin) <= world.SLEEP_SPIN for spin in velocity.angular],
    )
    craft = craft._replace(
        velocities=velocities,
        spins=velocity.angular,
        rest_time=jnp.where(still, craft.rest_time + world.DT, 0),
    )
    return _move(craft, linkage.arms, terrain, aloft)


def _no_contacts() -> Contacts:
    zeros = jnp.zeros(4, jnp.float32)
    return Contacts(jnp.zeros(4, jnp.int32), Vec(zeros, zeros), Vec(zeros, zeros), zeros, zeros)


def _per_leg(bits: jax.Array, leg: int) -> Scalar:
    return bits[2 * leg] | bits[2 * leg + 1]


def _joint(craft: Craft, leg: int) -> Joint:
    """Fold a leg's motor and its two limits into one bounded constraint."""
    angle, torque = opening(craft.angles, leg), craft.torques[leg]
    closed, splayed = angle <= world.MIN_OPENING, angle >= world.MAX_OPENING
    stopped = closed | (splayed & (torque <= _ROUNDING - world.MOTOR_IMPULSE))
    softness = jnp.where(_per_leg(craft.contacts.bit, leg) > 0, _SOFTNESS_ON_GROUND, _SOFTNESS_IN_FLIGHT)
    return Joint(
        target=jnp.where(stopped, 0, world.MOTOR_SPEED + softness * torque),
        softness=jnp.where(stopped, 0, softness),
        low=jnp.where(splayed, -_UNBOUNDED, -world.MOTOR_IMPULSE),
        high=jnp.where(closed, _UNBOUNDED, world.MOTOR_IMPULSE),
    )


class _Solution(NamedTuple):
    velocity: Motion
    torques: tuple[Scalar, ...]
    support: jax.Array
    friction: jax.Array


def _solve_velocity(linkage: Linkage, velocity: Motion, craft: Craft, aloft: bool) -> tuple[Motion, Craft]:
    """Run projected Gauss-Seidel over joints, support and friction, from the last step's impulses."""
    joints = [_joint(craft, leg) for leg in _LEGS]
    for leg in _LEGS:
        velocity = linkage.turn_joint(velocity, leg, craft.torques[leg])
    start = _Solution(velocity, craft.torques, craft.contacts.support, craft.contacts.friction)

    def in_flight() -> _Solution:
        now = start
        for _ in range(_FLIGHT_SWEEPS):
            now = _sweep_joints(linkage, joints, now)
        return now

    def on_ground() -> _Solution:
        return _solve_contacts(linkage, joints, craft.contacts, start)

    end = in_flight() if aloft else jax.lax.cond(craft.contacts.bit.any(), on_ground, in_flight)
    contacts = craft.contacts._replace(support=end.support, friction=end.friction)
    return end.velocity, craft._replace(torques=end.torques, contacts=contacts)


def _sweep_joints(linkage: Linkage, joints: list[Joint], now: _Solution) -> _Solution:
    velocity, right = linkage.relax_joint(now.velocity, 0, joints[0], now.torques[0])
    velocity, left = linkage.relax_joint(velocity, 1, joints[1], now.torques[1])
    return now._replace(velocity=velocity, torques=(right, left))


def _solve_contacts(linkage: Linkage, joints: list[Joint], contacts: Contacts, start: _Solution) -> _Solution:
    legs = jnp.arange(4) // 2
    row = functools.partial(linkage.row, 1 + legs, point=contacts.point)
    rows = row(direction=contacts.normal), row(direction=contacts.normal.perp())
    in_slot = table((*rows, select(legs == 0, *joints), start.support, start.friction))

    def each_contact(update: Callable[[Scalar, Any], Any], value: Any) -> Any:
        def visit(slot: Scalar, value: Any) -> Any:
            return jax.lax.cond(contacts.bit[slot] > 0, update, lambda _, same: same, slot, value)

        return jax.lax.fori_loop(jnp.uint32(0), jnp.uint32(4), visit, value)

    def warm_start(slot: Scalar, velocity: Motion) -> Motion:
        normal, tangent, _, support, friction = in_slot(slot)
        return velocity.plus(normal.response, support).plus(tangent.response, friction)

    def relax_contact(slot: Scalar, now: _Solution) -> _Solution:
        leg, (normal, tangent, joint, _, last_friction) = slot // 2, in_slot(slot)
        torque = select(leg == 0, *now.torques)
        relax = functools.partial(linkage.relax, leg=leg, joint=joint)
        velocity, support, torque = relax(
            now.velocity,
            row=normal,
            target=0,
            bounds=(0, _UNBOUNDED),
            impulse=now.support[slot],
            torque=torque,
        )
        grip = world.FRICTION * support
        velocity, friction, torque = relax(
            velocity,
            row=tangent,
            target=_SOFTNESS_OF_GRIP * last_friction,
            softness=_SOFTNESS_OF_GRIP,
            bounds=(-grip, grip),
            impulse=now.friction[slot],
            torque=torque,
        )
        return _Solution(
            velocity,
            select(leg == 0, (torque, now.torques[1]), (now.torques[0], torque)),
            *select(jnp.arange(4) == slot, (support, friction), (now.support, now.friction)),
        )

    def sweep(carry: tuple[_Solution, Scalar, Scalar]) -> tuple[_Solution, Scalar, Scalar]:
        old, count, _ = carry
        new = each_contact(relax_contact, _sweep_joints(linkage, joints, old))
        change = (abs(new.support - old.support) + abs(new.friction - old.friction)).sum()
        change += sum(abs(new.torques[leg] - old.torques[leg]) for leg in _LEGS)
        return new, count + 1, (change > _TOLERANCE) & (count + 1 < _MAX_SWEEPS)

    warm = start._replace(velocity=each_contact(warm_start, start.velocity))
    return jax.lax.while_loop(lambda carry: carry[2], sweep, (warm, 0, True))[0]


def _move(craft: Craft, arms: tuple[Vec, ...], terrain: jax.Array, aloft: bool) -> tuple[Craft, Scalar]:
    """Move each body in a straight line, rejoin them at the pivot, and lift the legs out of the ground."""
    angles = tuple(angle + spin * world.DT for angle, spin in zip(craft.angles, craft.spins, strict=True))
    rotations = [rotation(angle) for angle in angles]
    linkage = Linkage.posed(rotations)
    pivots = [arms[i] + craft.velocities[i] * world.DT - linkage.arms[i] for i in range(3)]
    travel = mass_average(pivots)
    pivot = craft.pivot + travel
    shift = linkage.project([p - travel for p in pivots], (0, 0, 0))
    limits = [_nearest_limit(opening(angles, leg)) for leg in _LEGS]
    for leg in _LEGS:
        shift, _ = linkage.relax_joint(shift, leg, limits[leg], 0)

    def lift_leg(shift: Motion, leg: Scalar) -> tuple[Motion, tuple[collision.Proximity, jax.Array]]:
        centre, turn, limit = select(leg == 0, *zip(linkage.arms[1:], rotations[1:], limits, strict=True))
        nears = collision.leg_proximities(collision.edges_near(terrain, pivot, centre), centre, turn)

        def row(near: collision.Proximity) -> Row:
            return linkage.row(leg + 1, point=near.point, direction=near.normal)

        def lift(shift: Motion, near: collision.Proximity) -> Motion:
            height = (world.REST_GAP - near.gap) * jnp.where(near.gap < world.IMPACT_GAP, 1, _EASING)
            return linkage.relax(
                shift, leg, limit, row(near), target=height, bounds=(0, _UNBOUNDED), impulse=0, torque=0
            )[0]

        def visit(shift: Motion, near: collision.Proximity) -> tuple[Motion, None]:
            return jax.lax.cond(near.gap < world.REST_GAP, lift, lambda same, _: same, shift, near), None

        shift, _ = jax.lax.scan(visit, shift, nears)
        gaps = nears.gap + row(nears).impulse.dot(shift)
        turned = jnp.where(leg == 0, *shift.angular[1:])
        nears = nears._replace(point=nears.point + nears.point.perp() * turned)
        return shift, (nears, gaps)

    def near_ground(shift: Motion) -> tuple[Motion, Contacts, jax.Array, Scalar]:
        shift, found = jax.lax.scan(lift_leg, shift, jnp.arange(2))
        nears, gaps = jax.tree.map(jnp.ravel, found)
        bit, support, friction = select(
            gaps <= world.TOUCH_GAP, (nears.bit, craft.contacts.support, craft.contacts.friction), (0, 0, 0)
        )
        struck = jnp.where(nears.gap < world.IMPACT_GAP, nears.bit, 0)
        hull_gap = collision.hull_gap(collision.edges_near(terrain, pivot, Vec(0, 0)), rotations[0])
        return shift, Contacts(bit, nears.point, nears.normal, support, friction), struck, hull_gap

    def clear(shift: Motion) -> tuple[Motion, Contacts, jax.Array, Scalar]:
        return shift, _no_contacts(), jnp.zeros(4, jnp.int32), jnp.float32(collision.FAR)

    near = collision.within_reach(terrain, [pivot + arm for arm in linkage.arms])
    shift, contacts, struck, hull_gap = (
        clear(shift) if aloft else jax.lax.cond(near, near_ground, clear, shift)
    )
    edges, grounded = zip(*(_sense(craft, leg, _per_leg(struck, leg)) for leg in _LEGS), strict=True)
    moved = craft._replace(
        pivot=pivot + linkage.at_pivot(shift),
        angles=tuple(angle + turn for angle, turn in zip(angles, shift.angular, strict=True)),
        contacts=contacts,
        edges=edges,
        grounded=grounded,
        hull_touching=hull_gap <= world.TOUCH_GAP,
        crashed=craft.crashed | craft.hull_touching | (hull_gap < world.IMPACT_GAP),
    )
    return moved, near | craft.contacts.bit.any()


def _nearest_limit(angle: Scalar) -> Joint:
    """Return the constraint that keeps a small displacement of a leg within its nearer limit."""
    return select(
        angle < (world.MIN_OPENING + world.MAX_OPENING) / 2,
        Joint(world.MIN_OPENING - world.ANGULAR_SLOP - angle, 0.0, 0.0, _UNBOUNDED),
        Joint(world.MAX_OPENING + world.ANGULAR_SLOP - angle, 0.0, -_UNBOUNDED, 0.0),
    )


def _sense(craft: Craft, leg: int, struck: Scalar) -> tuple[Scalar, Scalar]:
    """Return a leg's new `edges` and `grounded`, given the bits of the edges that it struck during the step.

    Gymnasium sets the flag when a leg meets any edge and clears it when the leg leaves any edge. So a foot
    that slides from one edge to the next reads as airborne, and policies trained there rely on it.
    """
    touched, before = _per_leg(craft.contacts.bit, leg), craft.edges[leg]
    met, left = (touched & ~before) > 0, (before & ~touched) > 0
    return touched | struck, ((craft.grounded[leg] | met) & ~left) | ((struck & ~touched) > 0)

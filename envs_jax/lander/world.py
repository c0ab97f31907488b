"""The dimensions of Gymnasium's LunarLander-v3 (Oleg Klimov) and Box2D's tolerances (Erin Catto).

Units are metres, kilograms, seconds and radians. x is measured from the middle of the landing pad.
The craft is three bodies, always in this order: hull, right leg, left leg. All three turn about one pivot,
which is the origin of each one's frame.
"""

import math

from envs_jax.lander.vector import Vec

DT = 1 / 50
PIXEL = 1 / 30

WIDTH = 600 * PIXEL
HEIGHT = 400 * PIXEL
PAD_HEIGHT = HEIGHT / 4
NUM_EDGES = 10
EDGE_WIDTH = WIDTH / NUM_EDGES

HULL_OUTLINE = tuple(
    Vec(x, y) * PIXEL for x, y in [(-17, -10), (17, -10), (17, 0), (14, 17), (-14, 17), (-17, 0)]
)
LEG_HALF_SIZE = Vec(2, 8) * PIXEL
LEG_DROP = 18 * PIXEL
# A leg's opening is its angle to the hull times its side, so that it grows as the leg is pushed up and out.
LEG_SIDES = (1, -1)
# Gymnasium states the limits as 0.4 and 0.9, but Box2D counts them from the -0.05 at which a leg is created.
MIN_OPENING, MAX_OPENING = 0.35, 0.85
MOTOR_SPEED = -0.3
MOTOR_IMPULSE = 40 * DT

# Of the outlines above, at densities 5 and 1. Inertias are about each body's own centre of mass.
CENTRES = (Vec(0.0, 0.1013072), Vec(20 * PIXEL, -LEG_DROP), Vec(-20 * PIXEL, -LEG_DROP))
MASSES = (4.8166667, 0.07111111, 0.07111111)
INERTIAS = (0.7838807, 0.001790947, 0.001790947)
TOTAL_MASS = sum(MASSES)

FRICTION = math.sqrt(0.1 * 0.2)  # The geometric mean of the ground's and a leg's.
MAX_SPEED = 2 / DT

# Distances between outlines.
TOUCH_GAP = 0.02  # Closer than this at the start of a step is a contact.
REST_GAP = 0.015  # A contact is eased out to here.
IMPACT_GAP = 0.00625  # Closer than this at the end of a step is an impact within that step.
ANGULAR_SLOP = math.radians(2)  # How far a joint may pass its limit.

SLEEP_SPEED = 0.01
SLEEP_SPIN = math.radians(2)
SLEEP_TIME = 0.5

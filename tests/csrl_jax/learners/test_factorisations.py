"""On a CPU no factorisation may get a batch of matrices, since jaxlib can then deadlock."""

import re

import jax
import numpy as np
import pytest

from csrl_jax.learners.auto.regression import Coefficients, Factors
from csrl_jax.learners.ucrl.linear import ridge


def posterior(rows):
    grams = jax.numpy.stack([rows.T @ rows] * 3)
    return Factors.of(grams, Coefficients(np.ones(4, "f"), np.ones((3, 2), "f")))


def planner(rows):
    return ridge(rows, counts=np.ones(6, "f"), means=rows[:, 0], penalty=1.0)


@pytest.mark.parametrize("function", [posterior, planner])
def test_each_call_of_lapack_gets_one_matrix(function):
    traced = jax.jit(jax.vmap(jax.vmap(function))).trace(np.ones((7, 5, 6, 4), "f"))
    text = traced.lower(lowering_platforms=("cpu",)).as_text()
    shapes = re.findall(r"custom_call @lapack_.* : \(tensor<([\dx]+)xf32>", text)
    assert shapes and all(shape.count("x") == 1 for shape in shapes)

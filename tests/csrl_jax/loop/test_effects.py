"""The default method, and the refusal of arguments that no method would use."""

import re

import flax.linen as nn
import optax
import pytest
from gymnax.environments import spaces

import csrl_jax as csrl
from csrl_jax import Elimination, Method, Randomised
from csrl_jax.cli import document
from csrl_jax.cli.experiment import sweep_arguments
from csrl_jax.loop.effects import Effects
from csrl_jax.runner.sweep import check_request
from tests.toys import DQN, LINEAR_DQN, QUIET, RULES, Maze, S, Shop

PLANNER, HASTY = csrl.UCRL(S, horizon=6), Elimination(patience=2)
AUTO = {"methods": ["auto"]}


class Numbered(Maze):
    def observation_space(self, params):
        return spaces.Discrete(S)


def methods(rules=RULES, **arguments):
    return check_request(Numbered(), rules, episodes=10, **arguments).methods


@pytest.mark.parametrize(
    ("arguments", "names"),
    [
        ({}, ["auto"]),
        ({"gamma": 0.5, "budget": csrl.Budget(2, 10), "grid": {"learner.n_step": [1, 2]}}, ["auto"]),
        ({"learner": DQN}, ["csrl", "unconstrained"]),
        ({"selector": csrl.UCB()}, ["csrl", "unconstrained"]),
        ({"elimination": HASTY}, ["csrl", "unconstrained"]),
        ({"learner": DQN, "rules": None}, ["csrl"]),
    ],
)
def test_a_call_that_names_no_method_or_part_runs_auto(arguments, names):
    assert list(methods(**arguments)) == names


REFUSED = [
    ("`elimination`", AUTO | {"elimination": Elimination()}),
    ("`elimination`", {"methods": ["ssbas", "unconstrained", "auto"], "elimination": HASTY}),
    ("`elimination`", {"selector": Randomised(), "elimination": HASTY}),
    ("`elimination`", {"methods": {"a": Method(), "b": Method(eliminate=False, elimination=HASTY)}}),
    ("`elimination`", {"methods": {"a": Method(elimination=Elimination())}, "elimination": HASTY}),
    ("`elimination`", {"budget": csrl.Budget(1, 10), "elimination": HASTY}),
    ("`elimination.measure`", {"learner": PLANNER, "elimination": Elimination(measure="absolute")}),
    ("'elimination.patience'", AUTO | {"grid": {"elimination.patience": [1, 2]}}),
    ("'elimination.margin'", {"methods": ["ssbas"], "grid": {"elimination.margin": [1, 2]}}),
    ("`return_range`", AUTO | {"return_range": (0, 1)}),
    ("`return_range`", {"rules": None, "learner": DQN, "return_range": (0, 1)}),
    ("`selector`", {"methods": ["unconstrained"], "selector": csrl.UCB()}),
    ("'selector.c'", {"methods": {"a": Method(only=("wide",))}, "grid": {"selector.c": [1, 2]}}),
    ("`selector.caution`", AUTO | {"selector": Randomised(caution=1), "learner": DQN}),
    ("`selector.share`", AUTO | {"selector": Randomised(share=0.5), "learner": DQN}),
    ("`selector.risk`", {"methods": ["ssbas"], "selector": Randomised(risk=0.5)}),
    ("`learner`", {"methods": {"a": Method(learner=PLANNER)}, "learner": DQN}),
    ("`learner.gamma`", {"learner": PLANNER.replace(gamma=0.5)}),
    ("`learner.hidden`", {"learner": DQN.replace(network=nn.Dense(4))}),
    (
        "'learner.learning_rate'",
        {"learner": DQN.replace(optimizer=optax.sgd(1)), "grid": {"learner.learning_rate": [1, 2]}},
    ),
    ("`budget`", {"methods": {"a": Method(budget=csrl.Budget(2, 10))}, "budget": csrl.Budget(3, 10)}),
    ("`budget.schedule`", {"budget": csrl.Budget(1, 10, "uniform")}),
]


@pytest.mark.parametrize(("name", "arguments"), REFUSED)
def test_an_argument_that_no_method_would_use_is_refused(name, arguments):
    with pytest.raises(csrl.InputError, match=f"{re.escape(name)} would have no effect"):
        csrl.sweep(Numbered(), episodes=10, **{"rules": RULES} | arguments)


@pytest.mark.parametrize(
    "arguments",
    [
        {"methods": ["auto", "ssbas", "csrl"], "elimination": HASTY, "return_range": (0, 1), "gamma": 0.5},
        {"methods": ["ssbas", "csrl"], "grid": {"elimination.patience": [1, 2]}},
        {"methods": {"a": Method(elimination=HASTY), "b": Method(elimination=HASTY, eliminate=False)}},
        {"budget": csrl.Budget(1, 10, "uniform"), "grid": {"budget.deployments": [1, 2]}},
        AUTO | {"learner": PLANNER, "selector": Randomised(caution=1)},
    ],
)
def test_one_method_that_uses_it_is_enough(arguments):
    assert list(methods(**arguments)) == list(arguments.get("methods", ["auto"]))


@pytest.mark.parametrize("arguments", [{"return_range": (0, 1)}, {"grid": {"selector.c": [1, 2]}}])
def test_a_bare_call_with_settings_of_the_papers_method_is_told_how_to_get_it(arguments):
    with pytest.raises(csrl.InputError, match="For the paper's method, name 'csrl'"):
        methods(**arguments)


@pytest.mark.parametrize("arguments", [{"learner": DQN, "methods": ["auto"]}, {"methods": ["csrl"]}])
def test_gamma_is_only_for_autos_own_learner(arguments):
    with pytest.raises(csrl.InputError, match="`gamma` is the discount"):
        methods(gamma=0.5, **arguments)


@pytest.mark.slow
def test_a_stored_sweep_goes_on_without_idle_arguments_and_the_bare_call_is_told_how(tmp_path, monkeypatch):
    job = {"learner": LINEAR_DQN, "grid": {"elimination.patience": [1, 2]}, "out": tmp_path, **QUIET}
    with monkeypatch.context() as lenient:  # as the releases that took anything
        lenient.setattr(Effects, "in_vain", lambda *_: {})
        lenient.setattr(Effects, "unused_paths", lambda _: [])
        csrl.sweep(Shop(), episodes=3, selector=csrl.AdaptiveUCB(), return_range=(0, 9), **job)
    with pytest.raises(csrl.InputError, match=r'To go on with it, add methods=\["csrl"\]'):
        csrl.sweep(Shop(), episodes=5, out=tmp_path, **QUIET)
    updates = []
    csrl.sweep(Shop(), episodes=5, callback=updates.append, **job)
    assert {int(episode) for update in updates for episode in update.episode} == {4, 5}


def experiment(folder, text):
    (folder / "r.py").write_text(
        "import flax.linen\nnet = flax.linen.Dense(4)\nleft = lambda obs: obs[:2] > 0"
    )
    problem = "" if "task" in text else 'env = "CartPole-v1"\nrules.left = "r.py:left"\n'
    (path := folder / "a.toml").write_text(f"episodes = 5\n{problem}{text}")
    return check_request(**sweep_arguments(document.read(path, ()), path)).methods


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("gamma = 0.9", ["auto"]),
        ("elimination.patience = 3", ["csrl", "unconstrained"]),
        ('methods = ["auto", "ssbas", "csrl"]\nelimination.patience = 3', ["auto", "ssbas", "csrl"]),
        ('task = "recommender"\nmethods = ["auto", "unconstrained"]', ["auto", "unconstrained"]),
        ('task = "hiv"\nmethods = ["csrl"]\nlearner.network = "r.py:net"', ["csrl"]),
    ],
)
def test_an_experiment_file_has_the_same_default(tmp_path, text, names):
    assert list(experiment(tmp_path, text)) == names


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ('methods = ["auto"]\nelimination.patience = 20', "elimination"),
        ("[methods.csrl]\n[methods.ssbas]\nelimination.patience = 3", "elimination"),
        ("return_range = [0, 1]", "return_range"),
        ("learner.warmup = 5\n[methods.csrl]\nlearner.warmup = 6", "learner.warmup"),
        ('methods = ["auto"]\ngamma = 0.9\nlearner = "Rainbow"', "gamma"),
        ('task = "recommender"\nmethods = ["auto"]\ngamma = 0.9', "gamma"),
    ],
)
def test_an_experiment_file_is_refused_a_key_with_no_effect(tmp_path, text, name):
    with pytest.raises(csrl.InputError, match=f"`{name}` (would have no effect|is the discount)"):
        experiment(tmp_path, text)

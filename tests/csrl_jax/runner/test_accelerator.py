"""The accelerator driver, run on the CPU and lowered for a GPU; and moving a run between the paths."""

import re
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr
from flax import struct

import csrl_jax as csrl
from csrl_jax.loop import accelerator, cpu
from csrl_jax.loop.problem import Problem
from csrl_jax.runner import batches, plan
from csrl_jax.runner.program import Program
from csrl_jax.runner.sweep import check_request
from tests import toys

pytestmark = pytest.mark.slow
JOB, RULES, quiet_sweep = toys.JOB, toys.RULES, toys.quiet_sweep
EAGER = JOB | {"elimination": csrl.Elimination(threshold=9.0, patience=2), "seeds": 3, "evaluate": 1}


def test_the_stack_shrinks_at_fixed_steps_and_changes_no_number(tmp_path, monkeypatch):
    monkeypatch.setattr(accelerator, "STAGE_STEPS", 64)
    advance, sizes = Program.advance, [{}, {}]

    def watched(self, settings, states, goals, rounds, size):
        stage = int(np.min(states.steps[np.asarray(goals)[:, 0] > states.bandit.tally.uses.sum(-1)])) // 64
        assert sizes[-1].setdefault(stage, size) == size
        return advance(self, settings, states, goals, rounds, size)

    def interrupt(update):
        if len(update.episode) and update.episode[-1] > 25:
            raise KeyboardInterrupt

    alone = quiet_sweep(**EAGER)
    monkeypatch.setattr(Program, "advance", watched)
    whole = quiet_sweep(**EAGER, batch=3)
    assert sizes[-1][0] == 4, "the rule with a single action is never in the stack"
    assert min(sizes[-1].values()) < 4
    xr.testing.assert_allclose(whole.data, alone.data, rtol=1e-3, atol=1e-5)

    sizes.reverse()
    monkeypatch.setattr(batches, "CHUNK_SECONDS", 1e-9)
    with pytest.raises(KeyboardInterrupt):
        quiet_sweep(**EAGER, batch=3, out=tmp_path, callback=interrupt)
    xr.testing.assert_equal(quiet_sweep(**EAGER, batch=3, out=tmp_path).data, whole.data)
    assert sizes[0] == sizes[1]


def test_methods_that_never_drop_have_their_own_batch_on_the_same_program():
    request = check_request(toys.Maze(), RULES, **JOB, methods=["csrl", "ssbas"])
    made = plan.make_plan(request.problem, request.runs(), 8, plan.local_capacity)
    assert [[run.method for run in runs] for _, runs in made.batches] == [["csrl"] * 2, ["ssbas"] * 2]
    assert len(made.programs) == 1


@pytest.mark.parametrize(("hidden", "sizes"), [((8,), [40]), ((1024, 1024), [20, 20])])
def test_a_gpu_keeps_methods_apart_only_if_their_stacks_are_large(hidden, sizes):
    job = JOB | {"learner": JOB["learner"].replace(hidden=hidden, train_every=2), "seeds": 20}
    request = check_request(toys.Maze(), RULES, **job, methods=["csrl", "ssbas"])
    gpu = plan.Capacity("gpu", (), 1, 2**36, pooled=False)
    made = plan.make_plan(request.problem, request.runs(), None, lambda *_: gpu)
    assert [len(runs) for _, runs in made.batches] == sizes


@struct.dataclass
class Untied(csrl.UCB):
    """Learners with no randomness earn the same returns, and rounding would choose among them."""

    def scores(self, state, tally):
        return super().scores(state, tally) - 1e-4 * jnp.arange(len(tally.uses))


@pytest.mark.parametrize("budget", [None, csrl.Budget(4, 60, "uniform")])
def test_concluding_episodes_once_in_a_round_changes_no_number(budget, monkeypatch):
    monkeypatch.setattr(accelerator, "_LONG_EPISODE", toys.LIMIT)
    monkeypatch.setattr(accelerator, "STAGE_STEPS", 64)
    job = EAGER | {"selector": Untied(), "learner": toys.Probe(), "budget": budget, "evaluate": 0}
    monkeypatch.setattr(accelerator, "_SHORT_ROUND", period := job["learner"].traits.train_every)
    assert accelerator.finishes_late(Problem(toys.Maze(), toys.Maze.default_params), period)
    alone = quiet_sweep(**job).data
    assert (alone["length"].cumsum("episode") % period > 0).any(), "some episodes end within a round"
    xr.testing.assert_allclose(quiet_sweep(**job, batch=3).data, alone, rtol=1e-3, atol=1e-5)


def lowered(learner, rules=RULES):
    request = check_request(toys.Maze(), rules, learner=learner, episodes=1, seeds=1)
    function, specs = Program(request.problem, rules, request.runs()[0].settings, 3).chunk()
    return jax.jit(function).trace(*specs)


def loops_that_wait(jaxpr):
    inner = (x for equation in jaxpr.eqns for x in jax.tree.leaves(list(equation.params.values())))
    own = sum(equation.primitive.name in ("while", "cond") for equation in jaxpr.eqns)
    return own + sum(loops_that_wait(x) for x in inner if hasattr(x, "eqns"))


def test_dqn_waits_for_the_host_only_in_its_outermost_loop():
    assert loops_that_wait(lowered(JOB["learner"]).jaxpr) == 1


def test_rules_multiply_in_true_float32_and_learners_as_they_are_told():
    rules = csrl.restrictions(linear=lambda s: jnp.ones((4, 11)) @ (s + jnp.arange(11.0)) > 0)
    for precision, expected in (("float32", "HIGHEST"), ("tensorfloat32", "HIGH")):
        text = (
            lowered(JOB["learner"].replace(precision=precision), rules)
            .lower(lowering_platforms=("cuda",))
            .as_text()
        )
        products = re.findall(r"dot_general.*precision = \[(\w+).*?(4x11x|$)", text, re.MULTILINE)
        assert {(kind, bool(rule)) for kind, rule in products} == {("HIGHEST", True), (expected, False)}


def test_jaxs_context_managers_hold_in_the_worker_threads():
    seen, device = set(), jax.devices()[0]

    def note(*_):
        settings = jax.default_matmul_precision.value, jax.default_device.value
        seen.add((threading.current_thread() is threading.main_thread(), *settings))

    with jax.default_matmul_precision("bfloat16"), jax.default_device(device):
        quiet_sweep(
            None,
            **JOB | {"episodes": 2, "elimination": None},
            callback=note,
            shape_reward=lambda r: note() or r,
        )
    assert seen - {(True, "bfloat16", device)} == {(False, "bfloat16", device)}


def test_a_run_moves_between_the_native_kernel_and_jax(tmp_path, monkeypatch):
    paths = []
    for episodes, wanted in ((15, "1"), (30, "0"), (45, "1")):
        monkeypatch.setenv("CSRL_JAX_NATIVE", wanted)
        moved = quiet_sweep(**JOB | {"episodes": episodes}, out=tmp_path)
        paths.append(moved.config["kernel"]["csrl"])
    assert paths == ["native", "jax", "native"]
    xr.testing.assert_allclose(moved.data, quiet_sweep(**JOB | {"episodes": 45}).data, rtol=1e-3, atol=1e-5)

    moved.policy().save(tmp_path / "policy.npz")
    with np.load(tmp_path / "policy.npz") as stored:
        assert "custom_call" not in jax.export.deserialize(bytearray(stored["program"])).mlir_module()


def test_a_tiny_run_that_steps_in_one_kernel_has_the_numbers_of_any_other(monkeypatch):
    tiny, found = cpu._tiny, []
    monkeypatch.setattr(cpu, "_tiny", lambda *given: found.append(tiny(*given)) or found[-1])
    job = {"learner": toys.DQN.replace(hidden=(32, 32)), "episodes": 40, "seeds": 1, "progress": False}
    joined = csrl.sweep(toys.Maze(), methods=["unconstrained"], **job).data
    monkeypatch.setattr(cpu, "_TINY_WORLD", 0)
    apart = csrl.sweep(toys.Maze(), methods=["unconstrained"], **job).data
    assert found[0] is not None and found[-1] is None
    xr.testing.assert_allclose(joined, apart, rtol=1e-3, atol=1e-5)

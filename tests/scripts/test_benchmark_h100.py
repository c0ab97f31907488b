"""The H100 workload's arithmetic, on cases small enough to work by hand. Nothing here needs the plugin."""

import json
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from scripts import benchmark
from scripts.benchmarks.h100 import estimate, hlo, runs
from scripts.benchmarks.h100.hlo import Counts, Module
from scripts.benchmarks.h100.lengths import Counter
from scripts.benchmarks.h100.runs import Run
from scripts.reproduce_fig2 import TASKS

PROGRAM = """
FileNames
1 "loop.py"

FunctionNames
1 "Driver.steps"

FileLocations
1 {file_name_id=1 function_name_id=1 line=7 end_line=7 column=4 end_column=9}

StackFrames
1 {file_location_id=1 parent_frame_id=1}

%put (p: f32[100,10], row: f32[1,10], i: s32[]) -> (f32[100,10], bf16[3]) {
  %p = f32[100,10]{1,0} parameter(0)
  %row = f32[1,10]{1,0} parameter(1)
  %i = s32[] parameter(2)
  %new = f32[100,10]{1,0} dynamic-update-slice(%p, %row, %i, %i)
  %other = bf16[3]{0} broadcast(%i), dimensions={}
  ROOT %both = (f32[100,10]{1,0}, /*index=1*/bf16[3]{0}) tuple(%new, %other)
}

%test (a: f32[5]) -> pred[] {
  %a = f32[5]{0} parameter(0)
  ROOT %go = pred[] compare(%a, %a), direction=LT
}

%one_copy (a: f32[5]) -> f32[5] {
  %a = f32[5]{0} parameter(0)
  ROOT %b = f32[5]{0} copy(%a)
}

%nothing (a: f32[5]) -> f32[5] {
  ROOT %a = f32[5]{0} parameter(0)
}

%body (a: f32[5]) -> f32[5] {
  %a = f32[5]{0} parameter(0)
  %rows = f32[2,5]{1,0} constant({...})
  ROOT %x = INSTRUCTION, metadata={op_name="f(x)" stack_frame_id=1}
}

ENTRY %main (a: f32[5]) -> f32[5] {
  %a = f32[5]{0} parameter(0)
  %once = f32[5]{0} copy(%a)
  %short = f32[5]{0} while(%once), condition=%test, body=%nothing
  ROOT %outer = f32[5]{0} while(%short), condition=%test, body=%body
}
"""
LOOP = "f32[5]{0} while(%a), condition=%test, body=%one_copy"
FIXED = LOOP + ', backend_config={"known_trip_count":{"n":"8"}}'
BRANCH = "f32[5]{0} conditional(%a, %a, %a), "
OUTER_TEST = Counts(kernels=1, waits=1, written=1)


def module(instruction):
    return Module(PROGRAM.replace("INSTRUCTION", instruction))


@pytest.mark.parametrize(
    ("shape", "size"),
    [("f32[2,3]{1,0}", 24), ("pred[]", 1), ("(bf16[5]{0}, /*index=1*/s64[2]{0})", 26), ("f8e4m3fn[7]", 7)],
)
def test_sizes(shape, size):
    assert hlo.size_in_bytes(shape) == size


@pytest.mark.parametrize(
    ("instruction", "lengths", "expected"),
    [
        ("f32[5]{0} bitcast(%a)", None, (0, 0, 0)),
        ("f32[5]{0} call(%a), to_apply=%one_copy", None, (1, 0, 20)),
        ("(f32[100,10]{1,0}, bf16[3]{0}) fusion(%a, %a, %a), kind=kLoop, calls=%put", None, (1, 0, 46)),
        ("f32[900,5]{1,0} scatter(%a, %a, %rows), to_apply=%nothing", None, (1, 0, 40)),
        ('(f32[4]{0}, s8[4096]{0}) custom-call(%a), custom_call_target="__cublas$gemm"', None, (1, 0, 16)),
        (FIXED, None, (8, 0, 160)),
        (LOOP, [2.5], (2.5 + 3.5, 3.5, 2.5 * 20 + 3.5)),
        (BRANCH + "branch_computations={%nothing, %one_copy}", [0.75, 0.25], (0.25, 1, 5)),
        (BRANCH + "true_computation=%one_copy, false_computation=%nothing", [0.75, 0.25], (0.25, 1, 5)),
    ],
)
def test_a_turn_of_the_outer_loop_is_counted(instruction, lengths, expected):
    program, measured = module(instruction), {"loop.py:7": lengths} if lengths else {}
    assert program.inner_sites() == set(measured)
    assert program.per_turn(measured) == OUTER_TEST.plus(Counts(*expected))


def test_a_functions_loop_can_be_left_out():
    assert module(FIXED).per_turn({}, without="steps") == OUTER_TEST
    assert module(FIXED).per_turn({}, without="updates").kernels == 9


def test_a_loop_that_was_not_measured_is_not_guessed():
    with pytest.raises(ValueError, match=r"while at loop\.py:7"):
        module(LOOP).per_turn({})


def test_loops_are_measured_in_lockstep_and_in_the_accelerators_form():
    def count_down(n):
        return jax.lax.while_loop(lambda n: n > 0, lambda n: n - 1, n)

    def turn(carry):
        i, rows = carry
        row = jax.lax.platform_dependent(rows[i], cpu=jnp.zeros_like, default=jax.jit(jax.vmap(count_down)))
        return i + 1, jax.lax.cond(i == 0, lambda: rows.at[i].set(row), lambda: rows)

    def program(rows):
        return jax.lax.while_loop(lambda carry: carry[0] < len(rows), turn, (0, rows))[1]

    rows = np.array([[1, 5], [3, 0], [0, 0], [2, 2]])
    counter = Counter(program, rows)
    np.testing.assert_array_equal(counter(rows), [[0, 0], *rows[1:]])

    def site(function, line):
        return f"{__file__}:{function.__code__.co_firstlineno + line}"

    assert counter.lengths() == {
        site(program, 1): [4],
        site(turn, 3): [0.75, 0.25],
        site(count_down, 1): [(5 + 3 + 0 + 2) / 4],
    }


def test_a_drop_is_placed_by_steps_and_not_by_episodes():
    assert runs.summarise(np.array([10, 30, 60, 100]), {"a": 2, "b": 0}) == Run(50, {"a": 0.2})


def test_the_stack_holds_the_fullest_run_that_is_still_going():
    # The short run needs 3 learners until step 10, then 2 until step 50. The long one needs 1 from 20 on.
    batch = [Run(50, {"a": 0.2}), Run(100, {"a": 0.1, "b": 0.2, "single": 0.9})]
    assert estimate.mean_stack(batch, ["U", "a", "b"], (3, 2, 1)) == pytest.approx((30 + 80 + 50) / 100)
    assert estimate.mean_stack(batch, ["U", "a", "b"], (3, 1)) == pytest.approx((150 + 50) / 100)


def test_the_cost_model():
    assert estimate.step_seconds(kernels=4, waits=2, written=335e6) == pytest.approx((10 + 30 + 200) * 1e-6)


@pytest.mark.parametrize("task", TASKS)
def test_the_stored_runs_cover_figure_2(task):
    arguments, stored = TASKS[task]("paper").arguments, runs.stored()[task]
    assert stored.keys() >= arguments["methods"].keys()
    assert {name for run in stored["csrl"] for name in run.dropped} <= set(arguments["rules"].names)


@pytest.mark.skipif(sys.platform != "linux", reason="The benchmark needs Linux.")
def test_the_json_is_keyed_by_program(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")  # so that the script's own setting is undone
    monkeypatch.setitem(
        benchmark.WORKLOADS, "h100", lambda x: x.add("hiv", {"waits_per_step": 2, "seeds": 3})
    )
    benchmark.main(only=["h100"], json_file=tmp_path / "counts.json")
    assert json.loads((tmp_path / "counts.json").read_text()) == {
        "h100": {"hiv": {"waits_per_step": 2, "seeds": 3}}
    }

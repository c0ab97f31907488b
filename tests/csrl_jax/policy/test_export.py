"""Policies and their files, against a linear policy worked out in NumPy."""

import json
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import csrl_jax as csrl
from csrl_jax import InputError
from csrl_jax.base import files
from csrl_jax.learners.deep.optimizer import initial_state
from csrl_jax.policy.greedy import Policy
from csrl_jax.rules.rule import View

HERE = Path(__file__).parent
KERNEL = np.array([[1, -1, 0], [0, 2, -1], [-2, 0, 1], [1, 1, -3]], np.float32)
OBS = np.random.default_rng(0).normal(size=(40, 4)).astype(np.float32)
SPEC = jax.ShapeDtypeStruct((4,), jnp.float32)


def linear_policy(rules, example=None):
    params = {"Dense_0": {"kernel": KERNEL, "bias": np.zeros(3, np.float32)}}
    learner = csrl.DoubleDQN(hidden=())
    state, only = initial_state(learner, params, False), rules.only(rules.names[-1])
    return Policy(learner, state, only, 3, lambda obs: obs - 1, example or View(SPEC))


def stored_policy():
    """The policy in `policy-format-1.npz`."""
    rules = csrl.restrictions(
        hard=lambda obs: (jnp.arange(3) != 0) | (obs[0] < 0), picky=lambda obs: obs[1:] > -0.5
    )
    return linear_policy(rules)


def expected(obs, mask=(True, True, True)):
    legal = [a for a in range(3) if mask[a] and (a != 0 or obs[0] < 0)]
    return max([a for a in legal if obs[1 + a] > -0.5] or legal, key=lambda a: (obs - 1) @ KERNEL[:, a])


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("export") / "policy.npz"
    stored_policy().save(path)
    return path


@pytest.fixture(scope="module", params=["live", "loaded", "saved again", "format 1"])
def policy(request, saved):
    if request.param == "saved again":
        csrl.load_policy(saved).save(saved := saved.with_name("again.npz"))
    if request.param == "live":
        return stored_policy()
    return csrl.load_policy(HERE / "policy-format-1.npz" if request.param == "format 1" else saved)


def test_it_obeys_its_scaling_its_rule_and_both_hard_masks(policy):
    assert policy.restriction == "picky" and policy.num_actions == 3
    assert [policy(obs.astype(np.float64)) for obs in OBS] == [expected(obs) for obs in OBS]
    for mask in ([1, 1, 0], [0, 0, 1]):
        assert [policy(obs.tolist(), mask=mask) for obs in OBS] == [expected(obs, mask) for obs in OBS]
    assert sum(expected(obs) != np.argmax((obs - 1) @ KERNEL) for obs in OBS) > 5


def test_it_refuses_rather_than_guess(policy):
    with pytest.raises(InputError, match="allows no action"):
        policy([1, 0, 0, 0], mask=[True, False, False])
    with pytest.raises(InputError, match="not finite"):
        policy([np.nan, 0, 0, 0])
    with pytest.raises(InputError, match=r"must have shape \(4,\)"):
        policy(OBS)


def test_decide_and_the_stored_program_run_under_vmap(saved):
    masks = np.ones((len(OBS), 3), bool)
    masks[0] = False
    live = stored_policy()
    for actions, ok in (
        jax.jit(jax.vmap(lambda obs, mask: live.decide(obs, mask=mask)))(OBS, masks),
        jax.lax.map(csrl.load_policy(saved).program, {"obs": OBS, "mask": masks}),
    ):
        assert ok.tolist() == masks[:, 0].tolist()
        assert actions.tolist() == [-(2**31), *map(expected, OBS[1:])]


def test_the_lines_in_the_docs_run_without_this_package_or_flax(saved):
    page = (HERE.parents[2] / "docs" / "guides" / "export.md").read_text()
    lines = re.search(r"## Without csrl-jax.*?```python\n(.*?)```", page, re.DOTALL)[1]
    hide = "import sys; sys.modules.update(csrl_jax=None, envs_jax=None, flax=None, gymnax=None)\n"
    lines = lines.replace("np.ones(2, bool)", "np.ones(3, bool)")
    lines += "print([int(act({'obs': o, 'mask': np.ones(3, bool)})[0]) for o in np.load('obs.npy')])"
    np.save(saved.with_name("obs.npy"), OBS)
    done = subprocess.run(
        [sys.executable, "-c", hide + lines], cwd=saved.parent, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout.splitlines()[-1]) == [expected(obs) for obs in OBS]


def test_the_file_serves_every_platform(saved):
    with np.load(saved) as file:
        assert jax.export.deserialize(bytearray(file["program"])).platforms == ("cpu", "cuda", "tpu")


def test_loading_outlives_the_wrapping_that_jax_stops_reading(saved, tmp_path):
    arrays, meta = files.load_arrays(saved, "policy", 2)
    files.save_arrays(tmp_path / "old.npz", "policy", 1, arrays | {"program": np.zeros(9, np.uint8)}, meta)
    assert csrl.load_policy(tmp_path / "old.npz")(OBS[0]) == expected(OBS[0])
    files.save_arrays(tmp_path / "new.npz", "policy", 3, arrays, meta)
    with pytest.raises(InputError, match="has format 3"):
        csrl.load_policy(tmp_path / "new.npz")


class Machine(NamedTuple):
    broken: int
    key: jax.Array


def test_it_asks_only_for_the_parts_of_state_and_info_that_rules_read(tmp_path):
    rules = csrl.restrictions(
        hard=csrl.from_state(lambda state: jnp.arange(3) != state.broken),
        told=csrl.from_info(lambda info: info["open"]),
    )
    example = View(OBS[0], Machine(0, jax.random.key(0)), {"open": np.ones(3, bool), "other": 0.0})
    linear_policy(rules, jax.eval_shape(lambda: example)).save(tmp_path / "policy.npz")
    policy = csrl.load_policy(tmp_path / "policy.npz")
    assert [field.name for field in policy.fields] == ["info.open", "mask", "obs", "state.broken"]
    assert policy(OBS[0], state=Machine(0, None), info={"open": [1, 1, 0]}) == 1
    assert policy(OBS[0], state={"broken": 1}, info={"open": [1, 1, 0]}) == 0
    with pytest.raises(InputError, match="Pass `info`"):
        policy(OBS[0], state={"broken": 1})
    with pytest.raises(InputError, match=r"no `state\.broken`"):
        policy(OBS[0], state={}, info={"open": [1, 1, 0]})


def test_a_rule_that_calls_python_acts_but_is_not_exported(tmp_path):
    def rule(obs):
        return jax.pure_callback(lambda _: np.arange(3) == 1, jax.ShapeDtypeStruct((3,), bool), obs)

    policy = linear_policy(csrl.restrictions(outside=rule))
    assert policy(OBS[0]) == 1
    with pytest.raises(InputError, match="cannot be exported"):
        policy.save(tmp_path / "policy.npz")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("mask", [[0, -np.inf, 0], [0.5, 1, 0], [np.nan, 1, 1], [0, 2, 1]])
def test_a_mask_of_other_numbers_is_refused(mask):
    policy = stored_policy()
    for call in (policy, policy.decide):
        with pytest.raises(InputError, match="`mask` holds"):
            call(OBS[0], mask=mask)
    decide = jax.jit(lambda mask: policy.decide(OBS[0], mask=mask))
    assert [x.item() for x in decide(np.float32(mask))] == [-(2**31), False]
    assert [x.item() for x in decide(np.float32([0, 1, 0]))] == [1, True]


@pytest.mark.parametrize("mask", [True, [True], [[True] * 3], [True] * 4])
def test_a_mask_of_another_shape_is_not_broadcast(mask):
    for decide in (stored_policy().decide, jax.jit(stored_policy().decide)):
        with pytest.raises(InputError, match=r"must have shape \(3,\)"):
            decide(OBS[0], mask=mask)


def test_the_file_names_no_source_file_even_if_the_one_it_renews_did(saved, tmp_path):
    arrays, meta = files.load_arrays(saved, "policy", 2)
    program = jax.jit(lambda inputs: stored_policy().decide(inputs["obs"], mask=inputs["mask"]))
    inputs = {"obs": OBS[0], "mask": np.ones(3, bool)}
    located = jax.export.export(program, platforms=meta["platforms"])(inputs).mlir_module_serialized
    assert b"test_export.py" in located
    arrays["stablehlo"] = np.frombuffer(located, np.uint8)
    files.save_arrays(tmp_path / "old.npz", "policy", 1, arrays, meta)
    csrl.load_policy(tmp_path / "old.npz").save(tmp_path / "new.npz")
    for path in (saved, tmp_path / "new.npz"):
        assert b".py" not in path.read_bytes()


def test_it_is_loaded_under_the_calling_convention_that_wrote_it(saved, tmp_path, monkeypatch):
    arrays, meta = files.load_arrays(saved, "policy", 2)
    written = jax.export.deserialize(bytearray(arrays["program"])).calling_convention_version
    assert meta["calling_convention"] == written
    used, call = [], jax.export.Exported.call

    def noting(exported, inputs):
        used.append(exported.calling_convention_version)
        return call(exported, inputs)

    monkeypatch.setattr(jax.export.Exported, "call", noting)
    for version in (9, 99):
        files.save_arrays(
            tmp_path / f"{version}.npz", "policy", 1, arrays, meta | {"calling_convention": version}
        )
    for path in (tmp_path / "9.npz", HERE / "policy-format-1.npz"):
        assert csrl.load_policy(path)(OBS[0]) == expected(OBS[0])
    assert used == [9, 10]
    with pytest.raises(InputError, match="calling convention 99"):
        csrl.load_policy(tmp_path / "99.npz")


def test_a_policy_saved_in_64_bit_mode_keeps_its_precision_without_it(tmp_path):
    rules = csrl.restrictions(fine=lambda obs: jnp.arange(3) == (obs[0] > 1 + 1e-12))
    with jax.enable_x64(True):
        linear_policy(rules, View(jax.ShapeDtypeStruct((4,), np.float64))).save(tmp_path / "wide.npz")
    csrl.load_policy(tmp_path / "wide.npz").save(tmp_path / "again.npz")
    for name in ("wide.npz", "again.npz"):
        policy = csrl.load_policy(tmp_path / name)
        assert [policy([1 + x, 0, 0, 0]) for x in (0, 1e-11)] == [0, 1]
    actions, _ = jax.lax.map(policy.program, {"obs": OBS, "mask": np.ones((len(OBS), 3), bool)})
    assert actions.tolist() == (OBS[:, 0] > 1).tolist()


def test_a_policy_saved_in_32_bit_mode_runs_in_64_bit_mode(saved):
    with jax.enable_x64(True):
        policy, wide = csrl.load_policy(saved), OBS.astype(np.float64)
        actions, _ = jax.lax.map(policy.program, {"obs": wide, "mask": np.ones((len(OBS), 3), bool)})
        assert actions.tolist() == [policy(obs) for obs in wide] == [expected(obs) for obs in OBS]


def test_a_tilde_is_the_home_directory(saved, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    csrl.load_policy(saved).save("~/policy.npz")
    assert [path.name for path in tmp_path.rglob("*")] == ["home", "policy.npz"]
    assert csrl.load_policy("~/policy.npz").restriction == "picky"

"""Replays that are fed many episodes at once, against plain lists of each episode's transitions."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from csrl_jax.base import trees
from csrl_jax.learners import Replay, Shapes, Transition
from csrl_jax.learners.auto.replay import SharedReplay
from csrl_jax.learners.auto.scales import ABSENT, Moments
from csrl_jax.learners.deep.prioritized import PrioritizedReplay
from csrl_jax.learners.migrations import upgrade
from envs_jax.xla import accelerator_forms

K, A, GAMMA, STEPS, KEY = 2, 3, 0.5, 3, jax.random.key(0)
SHAPES = Shapes(jax.ShapeDtypeStruct((), jnp.float32), A, K, None, interleaved=True)


def stack(items):
    return jax.tree.map(lambda *x: np.stack(x), *items)


def play(lanes, calls, logged=0, abandons=0.05):
    """The calls' arguments, the kept transitions, and the successor of each. `obs` is the serial number.

    The first `logged` are one episode. Lanes move at unlike rates, so some gaps are long.
    """
    rng, given, kept, successor, latest = np.random.default_rng(lanes), [], [], {}, {}
    rates = np.resize([0.9, 0.9, 0.5, 0.1], lanes)
    for call in range(calls):
        given.append([])
        for lane in rng.permutation(lanes):
            serial, before = len(kept), latest.get(lane)
            keep = lane == 0 if call < logged else rng.random() < rates[lane]
            action, last = rng.integers(A), call == logged - 1 or (call >= logged and rng.random() < 0.2)
            allowed, following = rng.random((2, K, A)) < [[1], [0.7]]
            step, gap = 0, rng.integers(-1, 4)
            if before is not None:
                step, gap, allowed = kept[before].step + 1, serial - before, kept[before].next_allowed
            numbers = np.float32([serial, rng.normal(), serial + 0.5]) if keep else np.float32([np.nan] * 3)
            ends = last and rng.random() < 0.5
            t = Transition(
                step, numbers[0], action, *numbers[1:], ends, last, allowed[:, action], following, gap
            )._replace(allowed=allowed)
            given[-1].append((t, keep))
            if keep:
                kept.append(t)
                successor[before] = serial
                latest[lane] = None if last or (call >= logged and rng.random() < abandons) else serial
    return stack(map(stack, given)), kept, successor


def after_each_call(memory, given, k):
    def call(store, arguments):
        store = memory.add_all(store, *arguments)
        return store, memory.sample(KEY, store, k)

    return jax.device_get(jax.jit(lambda: jax.lax.scan(call, memory.init(), given))())


@pytest.mark.parametrize(("lanes", "capacity"), [(6, 17), (12, 5)])
@pytest.mark.parametrize("kind", ["prioritized", "shared"])
def test_returns_follow_their_own_episodes(kind, lanes, capacity):
    logged, settings = 3 * (kind == "shared"), (SHAPES, capacity, (1, 300), 1, GAMMA, STEPS)
    given, kept, successor = play(lanes, 40, logged)
    if logged:
        _, batches = after_each_call(SharedReplay(*settings, logged), given, np.ones(K, bool))
    else:
        _, (batches, *_) = after_each_call(PrioritizedReplay(Replay(*settings), 0.5, 0.5), given, 1)
    lengths = set()
    for call, total in list(enumerate(np.cumsum(given[1].sum(1))))[3:]:
        batch = jax.tree.map(lambda x, call=call: x[call], batches)
        starts, ends = batch.obs[0], batch.next_obs[0]
        if logged:
            assert batch.held.largest_reward == max(abs(t.reward) for t in kept[:total])
            starts, ends = (x[:, 0] * np.arange(total).std() + (total - 1) / 2 for x in (starts, ends))
        held = {*range(logged), *range(max(total - capacity, 0), total)}
        held = [i for i in sorted(held) if logged or kept[i].shared[1]]
        drawn, places = np.unique(np.round(starts).astype(int), return_index=True)
        assert not held or drawn.tolist() == held
        for start, at in zip(held, places, strict=False):
            path = [start]
            while len(path) < STEPS and (after := successor.get(path[-1], total)) < total:
                if not (logged or kept[after].shared[1]):
                    break
                path.append(after)
            lengths.add(len(path))
            reward = sum(GAMMA**i * kept[serial].reward for i, serial in enumerate(path))
            assert abs(ends[at] - path[-1] - 0.5) < 0.01 and abs(batch.reward[0, at] - reward) < 1e-5
            assert batch.discount[0, at] == (0 if kept[path[-1]].terminated else GAMMA ** len(path))
            if logged:
                assert (batch.trains[0, at] == np.all([kept[i].shared for i in path], axis=0)).all()
            else:
                assert (batch.next_allowed[0, at] == kept[path[-1]].next_allowed[1]).all()
    assert lengths == {1, 2, 3} if capacity > lanes else given[1].sum(1).max() > capacity + 1


@pytest.mark.parametrize(("kind", "k"), [(Replay, 1), (SharedReplay, np.ones(K, bool))])
def test_one_episode_at_a_time_gives_the_plain_batches_with_links_made_or_migrated(kind, k):
    given, *_ = play(1, 40, abandons=0.2)
    linked, plain = (kind(SHAPES._replace(interleaved=x), 9, (1, 50), 1, GAMMA, STEPS) for x in (True, False))
    (store, wanted), (today, found) = after_each_call(plain, given, k), after_each_call(linked, given, k)
    assert store.ring.links is None
    jax.tree.map(np.testing.assert_array_equal, found, wanted)

    def upgraded(store):
        arrays = {f".store{name}": x for name, x in trees.to_arrays(store).items()}
        arrays = upgrade(arrays, SimpleNamespace(store=today))
        return trees.from_arrays({name[6:]: x for name, x in arrays.items()}, today, "it")

    jax.tree.map(np.testing.assert_array_equal, upgraded(today), today)
    migrated = jax.jit(linked.sample)(KEY, upgraded(store), k)
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y[-1], atol=1e-6), migrated, wanted)


def test_new_transitions_get_the_highest_priority():
    memory = PrioritizedReplay(Replay(SHAPES, 9, (1, 1), 1, GAMMA), 0.5, 0.5)
    transitions, keep = jax.tree.map(lambda x: x[0], play(6, 1)[0])
    store = jax.jit(memory.add_all)(memory.init()._replace(highest=jnp.array([2.0, 3.0])), transitions, keep)
    assert store.priorities.tolist() == [[2, 3]] * keep.sum() + [[1, 1]] * (10 - keep.sum())


def test_a_memory_with_its_own_add_sees_every_transition_in_order():
    class Doubled(Replay):
        def add(self, store, transition, keep):
            return super().add(store, transition._replace(reward=2 * transition.reward), keep)

    given, settings = play(6, 12)[0], (SHAPES, 17, (1, 50), 1, GAMMA, STEPS)
    found, usual = (after_each_call(kind(*settings), given, 0)[1] for kind in (Doubled, Replay))
    jax.tree.map(np.testing.assert_array_equal, found, usual._replace(reward=2 * usual.reward))


@pytest.mark.parametrize("accelerator", [False, True])
def test_moments_of_many_rows_count_a_missing_value_as_the_mean_at_its_time(accelerator):
    rng = np.random.default_rng(0)
    x, keep = 100 + rng.normal(size=(5, 8, 4)).astype(np.float32), rng.random((5, 8)) < 0.7
    x[rng.random(x.shape) < [0, 0.3, 0.85, 1]], keep[0] = ABSENT, False
    x[~keep], moments, add_all = np.nan, Moments.none(4), jax.jit(Moments.add_all)
    for rows in zip(x, keep, strict=True):
        with accelerator_forms(accelerator):
            moments = add_all(moments, *rows)
    assert moments.steps == keep.sum()
    for i, column in enumerate(x[keep].T[:3].astype(float)):
        known, filled = column[column != ABSENT], []
        for value in column:
            filled.append(value if value != ABSENT else np.mean(filled) if filled else known[0])
        wanted = [np.mean(filled), np.var(filled), known.min(), known.max()]
        np.testing.assert_allclose([each[i] for each in moments[1:]], wanted, rtol=2e-5)
    assert [each[3] for each in moments[1:]] == [0, 0, np.inf, -np.inf]

"""A method must not look better for failing on its hard seeds."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct
from gymnax.environments import environment, spaces
from matplotlib.figure import Figure

import csrl_jax as csrl
from csrl_jax.tasks.task import Preset, Task
from scripts import compare_auto as suite
from scripts import reproduce_lsvi as lsvi
from scripts.reproduction import panels, search, tables
from tests.toys import Probe

HARD = [0, 3, 4, 7]
SKILL = np.where(np.isin(np.arange(10), HARD), 2.0, 10.0)[:, None]
RETURNS = SKILL + np.random.default_rng(0).normal(0, 0.1, (10, 40))
TASK = Task("toy", Preset.SMOKE, 1, {})


@pytest.fixture
def result(synthetic):
    """`ssbas` earns 0.5 less than `csrl` in every episode, and fails after five on the hard seeds."""
    found = synthetic({"csrl": RETURNS, "ssbas": RETURNS - 0.5}, failed={(1, s): 5 for s in HARD})
    found.data["evaluation"] = (
        found.data["episode_return"].isel(episode=-1, drop=True).expand_dims(restriction=["U", "a"], axis=-1)
    )
    return found


def counted():
    returns = (RETURNS - 0.5).astype(np.float32)
    returns[HARD, 5:] = min(returns[:, :5].min(), RETURNS.min())
    return returns


@pytest.mark.parametrize("statistic", ["mean", "iqm"])
@pytest.mark.parametrize("measure", ["final", "cumulative", "evaluation"])
def test_the_worse_method_is_still_behind(result, statistic, measure):
    rows = result.summary(statistic).xs(measure, level="measure")
    assert rows.loc["ssbas", statistic] < rows.loc["csrl", statistic]
    assert rows[["seeds", "failed"]].values.tolist() == [[10, 0], [10, 4]]
    # It wins only with its six easy seeds against the other's four hard ones.
    assert result.probability_of_improvement("ssbas", "csrl", measure)["probability"].item() == 0.24


def test_curves_plots_and_the_report_count_the_lowest_return(result, tmp_path):
    np.testing.assert_allclose(result.curves().loc["ssbas"], counted())
    assert result.summary().loc[("ssbas", "cumulative"), "mean"] == pytest.approx(counted().sum(1).mean())
    np.testing.assert_allclose(result.plot(window=1).axes[0].lines[1].get_ydata(), counted().mean(0), 1e-6)
    assert np.isnan(result.summary("iqm", variable="delta").loc[("ssbas", "final"), "iqm"])
    result.report(tmp_path / "report.html")
    assert "the lowest return that any run had" in (tmp_path / "report.html").read_text()


def test_the_figures_and_their_tables_count_it_too(result):
    part = panels.Part(TASK, result)
    reached = tables.reach(part.curves(), window=1)
    assert np.isfinite(reached["csrl"].episodes[0, 1]) and np.isinf(reached["ssbas"].episodes[0, 1])
    assert part.seeds == "10 seeds (failed: 4 of ssbas)"
    panels.pick_rate(axes := Figure().add_subplot(), part, "", ["U"])
    assert axes.lines[1].get_ydata().tolist() == [1] * 5 + [0.6] * 35
    result.data["policy_value"], result.data["switches"] = (
        result.data["episode_return"],
        result.data["chosen"] + 1,
    )
    assert lsvi.table(lsvi.runs_of(result, 11)).loc["ssbas", "regret"] == pytest.approx(11 - counted().mean())


def test_separate_sweeps_share_one_lowest_return(synthetic):
    fragile = synthetic({"auto": RETURNS - 0.5}, failed={(0, s): 0 for s in HARD})
    parts = {suite.BASELINE: synthetic({"tuned": RETURNS}), "none": fragile}
    table = suite.table(panels.comparable({name: panels.Part(TASK, x) for name, x in parts.items()}), 11)
    assert table.loc["none", "ratio"] > 1 and table["failed"].tolist() == [0, 4]


def test_tuning_prefers_settings_that_do_not_fail(result):
    steady, fragile = map(np.array, search.seed_scores(result))
    start = {name: ladder[1] for name, ladder in search.LADDERS.items()}

    def score(points):
        return [steady if point["n_step"] == 1 else fragile + 100 for point in points]

    assert search.climb(start, score, 1) == start | {"n_step": 1}


@pytest.mark.parametrize(
    ("played", "verdict"), [(0, "unclear"), (20, "unclear"), (199, "unclear"), (None, "helpful")]
)
def test_a_rule_is_not_called_helpful_because_the_seeds_that_it_harms_failed(synthetic, played, verdict):
    """It gains 1 on six seeds and loses 3 on four, so its true gain is -0.6. The last case has no harm."""
    chosen, hard = np.arange(200) % 2, SKILL == 2
    returns = chosen * np.where(hard & (played is not None), -3, 1) + np.random.default_rng(1).normal(
        0, 0.1, (10, 200)
    )
    failed = {(0, s): 195 if played is None else played for s in HARD}
    result = synthetic({"m": returns}, {"m": chosen}, failed=failed)
    row = result.verdicts().loc["m", "a"]
    assert (row["verdict"], row["failed"]) == (verdict, 4)
    assert played == 0 or row["low"] < (1 if played is None else -0.6) < row["high"]


@struct.dataclass
class Fragile(Probe):
    """It diverges once it has seen a return below `least`."""

    least: float = 0.0
    traits = csrl.learners.Traits()

    def memory(self, shapes):
        return Lowest()

    def update(self, key, q, lowest):
        return q, csrl.learners.Report(jnp.where(lowest < self.least, jnp.nan, 1.0), jnp.float32(1))


class Lowest(csrl.learners.Memory):
    def init(self):
        return jnp.float32(9)

    def add(self, store, transition, keep):
        return jnp.minimum(store, transition.reward)

    def sample(self, key, store, k):
        return store

    def ready(self, store):
        return jnp.ones(1, bool)


class Lottery(environment.Environment):
    """Pays 1, or in one episode of ten -9."""

    default_params = environment.EnvParams(1)

    def reset_env(self, key, params):
        return jnp.int32(0), environment.EnvState(jnp.int32(0))

    def step_env(self, key, state, action, params):
        return jnp.int32(0), state, jnp.where(jax.random.uniform(key) < 0.1, -9.0, 1.0), True, {}

    def action_space(self, params):
        return spaces.Discrete(4)


@pytest.mark.slow
def test_in_a_sweep_a_learner_that_diverges_on_bad_luck_is_behind_one_that_goes_on():
    methods = {name: csrl.Method(learner=Fragile(least=x)) for name, x in (("steady", -99), ("fragile", 0))}
    with pytest.warns(csrl.SweepWarning, match="runs failed"):
        result = csrl.sweep(Lottery(), methods=methods, episodes=10, seeds=8, progress=False)
    rows = result.summary().xs("cumulative", level="measure")
    assert 0 < rows.loc["fragile", "failed"] < 8
    assert rows.loc["fragile", "mean"] < rows.loc["steady", "mean"] < 10

import csv
import json
import subprocess
import sys

import pytest
from flax import struct
from typer.testing import CliRunner

import csrl_jax
from csrl_jax import tasks
from csrl_jax.cli import document
from csrl_jax.cli.app import app
from csrl_jax.cli.experiment import sweep_arguments
from csrl_jax.runner.sweep import check_request

CODE = '''
import flax.linen as nn
import jax.numpy as jnp
from flax import struct
from gymnax.environments import environment, spaces

import csrl_jax


@struct.dataclass
class Params(environment.EnvParams):
    prizes: jnp.ndarray = struct.field(default_factory=lambda: jnp.array([0.0, 0.5, 1.0]))


class Doors(environment.Environment):
    """One choice among three prizes."""

    def __init__(self, bonus: float = 0.0):
        self.bonus = bonus

    default_params = property(lambda self: Params())

    def reset_env(self, key, params):
        return jnp.ones(1), environment.EnvState(time=jnp.int32(0))

    def step_env(self, key, state, action, params):
        return jnp.ones(1), state, params.prizes[action] + self.bonus, jnp.bool(True), {}

    def action_space(self, params):
        return spaces.Discrete(3)


def best(obs):
    return jnp.arange(3) == 2


def worst(obs):
    return jnp.arange(3) == 0


def short(obs):
    return jnp.ones(2, bool)


both = csrl_jax.restrictions(best=best, worst=worst)
network = nn.Dense(3)
'''

TOML = """
episodes = 60
seeds = 4
methods = ["csrl"]

[env]
name = "doors.py:Doors"
options.bonus = 10
params.prizes = [0, 1, 2]

[rules]
best = "doors.py:best"
"=[red]worst" = "doors.py:worst"

[learner]
hidden = [4]
replay_size = 256

[selector]
c = 10

[grid]
"elimination.patience" = [3, 1000]
"""


def csrl(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("experiment")
    (home / "doors.py").write_text(CODE)
    return home


@pytest.fixture
def check(home):
    """The configuration that `--check` prints, or its error message."""

    def check(*overrides, text=TOML):
        (home / "check.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
        done = csrl("run", home / "check.toml", "--check", *(f"--set={item}" for item in overrides))
        assert done.exit_code == (2 if done.stderr else 0)
        return done.stderr or json.loads(done.stdout)

    return check


@pytest.fixture(scope="module")
def printed(home):
    (home / "doors.toml").write_text(TOML)
    done = csrl("run", home / "doors.toml", "--set", "out=runs/first", "--set", "elimination.threshold=100")
    assert done.exit_code == 0, done.stderr
    return done.stdout


@pytest.mark.slow
def test_run_names_the_harmful_rule_dropped_or_not(home, printed):
    assert sum("=[red]worst" in line and "harmful" in line for line in printed.splitlines()) == 2
    verdicts = csrl_jax.load(home / "runs/first").verdicts().loc["csrl"]
    assert verdicts.xs("=[red]worst", level="rule")["dropped"].to_dict() == {3: 4, 1000: 0}
    assert verdicts.xs("best", level="rule")["mean_return"].tolist() == [12, 12]
    assert "was dropped in 4 of 4 seeds" in (home / "runs/first/report.html").read_text()


def test_the_explanation_of_drops_agrees_with_the_engine(home, printed):
    result = csrl_jax.load(home / "runs/first")
    drops, frame = result.drops(), result.to_frame()
    assert len(drops) == 4 and set(drops["looser"]) == {"U"} and set(drops["mean"]) == {10}
    assert (drops["leader_mean"] == 12).all() and (drops["max_delta"] <= drops["threshold"]).all()
    uses = frame[(frame["rule"] == "=[red]worst") & (frame["elimination.patience"] == 3)].groupby("seed")
    assert uses.size().tolist() == [3] * 4 and uses["episode"].max().tolist() == drops["episode"].tolist()


def test_report(home, printed, tmp_path):
    run = home / "runs/first"
    done = csrl(
        "report", run, "--html", tmp_path / "r.html", "--csv", tmp_path / "r.csv", "--statistic", "iqm"
    )
    assert "iqm" in done.stdout and "harmful" in (tmp_path / "r.html").read_text()
    with (tmp_path / "r.csv").open(newline="") as file:
        assert len(list(csv.DictReader(file))) == 2 * 4 * 60
    assert "a run's own data" in csrl("report", run, "--csv", run / "results.nc").stderr
    assert "There are no results" in csrl("report", tmp_path).stderr


@pytest.mark.slow
def test_a_run_by_steps_with_episodes_side_by_side(home, tmp_path):
    text = TOML.replace("episodes = 60\nseeds = 4", "steps = 20\nparallel = 2\nseeds = 1").split("[grid]")[0]
    (home / "steps.toml").write_text(text)
    assert "average" in csrl("run", home / "steps.toml", "--out", tmp_path).stdout
    result = csrl_jax.load(tmp_path)
    assert result.config["methods"]["csrl"]["parallel"] == 2
    assert result.data["step"].max() == 20
    assert "cumulative" in csrl("report", tmp_path, "--by", "episodes").stdout
    assert csrl("list", tmp_path).stdout.endswith("csrl (20 steps)\n")


def test_steps_replace_a_tasks_episodes_and_leave_a_budget_to_name_its_own(check):
    task = 'task = "recommender"\npreset = "smoke"\nsteps = 900'
    methods = check("methods.csrl.parallel=4", "methods.ssbas.steps=50", text=task)["methods"].values()
    assert [(x["episodes"], x["steps"], x["parallel"]) for x in methods] == [(None, 900, 4), (None, 50, 1)]
    assert "[budget] needs `episodes`" in check("budget.deployments=2", text=task)


def test_list_runs(home, printed):
    for name, file in (("stopped", "run.npz"), ("broken", "results.nc")):
        (home / "runs" / name).mkdir()
        (home / "runs" / name / file).write_text("")
    broken, first, stopped = csrl("list", home).stdout.splitlines()
    assert "damaged" in broken and stopped.endswith("unfinished")
    assert first.endswith("doors; 4 seeds of csrl (60 episodes); 2 values of elimination.patience")
    assert "no directory" in csrl("list", home / "nowhere").stderr


@pytest.mark.slow
def test_python_m_lists_the_catalog():
    done = subprocess.run(
        [sys.executable, "-m", "csrl_jax", "list"], capture_output=True, text=True, check=True
    )
    assert {"CartPole-v1", "HIV-v0", "DoubleDQN", "Rainbow", "UCB", "ssbas"} <= set(done.stdout.split())


def test_overrides(check):
    config = check(
        "name=My run",
        "seeds=[4, 7]",
        "methods.csrl.learner.network=doors.py:network",
        "grid.elimination.patience=[1, 2, 3]",
        "methods.ssbas.selector.exponent=0.25",
        "methods.mine={only = 'best', episodes = 9, learner = 'Rainbow'}",
        "order=[['U', 'best']]",
        "hard=doors.py:best",
    )
    assert (config["name"], config["runs"], config["hard"]) == ("My run", 3 * 3 * 2, True)
    assert ["U", "best"] in config["order"]
    usual, ssbas, mine = config["methods"].values()
    assert ssbas["learner"]["hidden"] == [4] and usual["learner"]["network"]["type"] == "Dense"
    assert ssbas["selector"] == {"type": "UCB", "c": 10, "exponent": 0.25} and not ssbas["eliminate"]
    assert (mine["only"], mine["episodes"], mine["learner"]["type"]) == (["best"], 9, "Rainbow")
    assert list(check("methods=['ssbas', 'csrl']")["methods"]) == ["ssbas", "csrl"]
    assert "'elimination.patience' would have no effect" in check("methods=['ssbas']")
    assert check("rules=doors.py:both")["restrictions"] == ["U", "best", "worst"]


def test_a_budget_reaches_every_method_and_spans_its_episodes(check):
    config = check(
        "budget.deployments=5",
        "methods.short={episodes = 30, budget.schedule = 'uniform'}",
        "methods.ahead.budget.episodes=600",
        "grid.budget.deployments=[2, 4]",
    )
    budgets = [method["budget"] for method in config["methods"].values()]
    assert [(b["deployments"], b["episodes"], b["schedule"]) for b in budgets] == [
        (5, 60, "geometric"),
        (5, 30, "uniform"),
        (5, 600, "geometric"),
    ]
    assert config["runs"] == 3 * 2 * 2 * 4
    assert "A budget needs `deployments`" in check("budget.schedule=uniform")
    assert "at most budget.episodes (60)" in check("budget.deployments=61")


def test_named_environments(check):
    config = check("env.params.gravity=3", text='env = "CartPole-v1"\nepisodes = 1')
    assert config["env"]["params"]["gravity"] == 3 and list(config["methods"]) == ["auto"]
    assert "Did you mean 'group'" in check("env.options.grup=1", text='env = "HIV-v0"\nepisodes = 1')
    assert "gravity must be between" in check(
        "env.options.gravity=1", text='env = "LunarLander-v0"\nepisodes = 1'
    )
    assert "discrete actions" in check(text='env = "Pendulum-v1"\nepisodes = 1')


def test_a_newly_exported_selector_is_found(check, monkeypatch):
    @struct.dataclass
    class Patient(csrl_jax.UCB):
        wait: int = 1

    monkeypatch.setattr(csrl_jax, "Patient", Patient, raising=False)
    monkeypatch.setattr(csrl_jax, "__all__", [*csrl_jax.__all__, "Patient"])
    assert check("selector=Patient", "selector.wait=4")["methods"]["csrl"]["selector"]["wait"] == 4


def test_a_new_task_is_found_and_overrides_reach_all_its_methods(check, monkeypatch, tmp_path):
    (tmp_path / "toy.py").write_text(
        "import gymnax, csrl_jax as c\n"
        "from csrl_jax.tasks.task import Task\n"
        "def task(preset):\n"
        "    methods = {'a': c.Method(), 'b': c.Method(learner=c.DoubleDQN(warmup=7), episodes=99)}\n"
        "    env = gymnax.make('CartPole-v1')[0]\n"
        "    return Task('toy', preset, 1, dict(env=env, episodes=len(preset), methods=methods))\n"
    )
    monkeypatch.setattr(tasks, "__path__", [str(tmp_path)])
    text = 'task = "toy"\npreset = "smoke"'
    assert [method["episodes"] for method in check(text=text)["methods"].values()] == [5, 99]
    b = check("learner.gamma=0.5", "episodes=3", text=text)["methods"]["b"]
    assert (b["learner"]["gamma"], b["learner"]["warmup"], b["episodes"]) == (0.5, 7, 3)
    assert "Did you mean 'smoke'" in check("preset=smok", text=text)
    assert "Remove `task` or `env`" in check("env=CartPole-v1", text=text)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("episode=3", "Did you mean 'episodes'"),
        ("env.param.x=1", "Did you mean 'params'"),
        ("env.params.prize=1", "Did you mean 'prizes'"),
        ("env.options.bonos=1", "Did you mean 'bonus'"),
        ("env=Cartpole-v1", "Did you mean 'CartPole-v1'"),
        ("learner.learning_rat=1", "Did you mean 'learning_rate'"),
        ("learner.typ=Rainbow", "Did you mean 'type'"),
        ("learner=rainbow", "Did you mean 'Rainbow'"),
        ("elimination.treshold=1", "Did you mean 'threshold'"),
        ("methods=['sbas']", "Did you mean 'ssbas'"),
        ("methods.csrl.onl='best'", "Did you mean 'only'"),
        ("methods.csrl.only='bets'", "Did you mean 'best'"),
        (
            "methods.csrl.selector.exponen=1",
            "key in [methods.csrl.selector] 'exponen'. Did you mean 'exponent'",
        ),
        ("grid.selector.cc=[1]", "Did you mean 'selector.c'"),
        ("rules.best=doors.py:bets", "Did you mean 'best'"),
        ("episodes=1.5", "episodes must be a whole number, not 1.5"),
        ("seeds=true", "seeds must be a whole number or a list, not true"),
        ("learner.hidden=64", "learner.hidden must be a list, not 64"),
        ("learner.hidden=[8, 1.5]", "learner.hidden must be a list whose item 2 is a whole number"),
        ("learner.network=3", 'learner.network must be a Python object named as "file.py:name"'),
        ("learner.double=no", "learner.double must be true or false, not 'no'"),
        ("learner.gamma=2", "learner.gamma must be a number from 0 to 1"),
        ("learner=doors.py:Doors", "not a class with the methods of a learner"),
        ("return_range=[1, 0]", "low < high"),
        ("env.params.prizes=[1, 2]", "must be a longer list"),
        ("grid.selector.c=1", "must be a list of values"),
        ("grid.selector.c=['a']", "Each value of grid.selector.c must be a number"),
        ("rules.best=gone.py:best", "there is no file"),
        ("rules.best=doors.py:both", "must be a function"),
        ("rules.best=doors.py:short", "a mask must be bool[3]"),
        ("rules.hard=doors.py:best", "would be an ordinary rule"),
        ("rules.best=lambda obs: obs > 0", "file.py:name"),
        ("rules.best=doors.py:best(0)", "Unknown name"),
        ("preset=smoke", "no `task`"),
        ("episodes", "--set takes key=value"),
        ("", "--set takes key=value"),
    ],
)
def test_mistakes_are_named(check, override, message):
    assert message in check(override)


def test_files_as_editors_save_them(check, home):
    assert check(text=TOML.replace("\n", "\r\n").encode("utf-8-sig")) == check()
    assert "Save it as UTF-8" in check(text=TOML.encode("utf-16"))
    assert "line 2" in check(text="seeds = 1\nepisodes =\n")
    assert "Name an environment" in check(text="")
    assert "episodes = 300" in check(text='env = "CartPole-v1"')
    assert "above the file's first [table]" in check(
        text=TOML.replace("[selector]", "evaluate = 1\n[selector]")
    )
    assert "Cannot read" in csrl("run", home / "missing.toml").stderr


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("x = 1\ndef rule(obs)\n    return obs\n", "line 2): SyntaxError: expected ':'"),
        ("x = 1\n\nimport no_such_module\n", "line 3): ModuleNotFoundError"),
        ("def limit():\n    return {}['dose']\nlimit()\n", "line 2): KeyError: 'dose'"),
        ("def rule(obs):\n    return obs.legal\n", "line 2): AttributeError"),
    ],
)
def test_a_mistake_in_a_rules_file_is_one_line_that_says_where(check, tmp_path, code, words):
    (tmp_path / "faulty.py").write_text(code)
    message = check(f"rules.best={tmp_path / 'faulty.py'}:rule")
    assert f"{tmp_path / 'faulty.py'}, {words}" in message and message.count("\n") == 1


def test_a_tilde_is_the_home_directory_in_the_file_and_on_the_command_line(check, home, monkeypatch):
    monkeypatch.setenv("HOME", str(home))
    assert check("out=~/x", "rules.best=~/doors.py:best")["out"] == str(home / "x")
    assert json.loads(csrl("run", "~/check.toml", "--check", "--out=~/y").stdout)["out"] == str(home / "y")
    assert f"no directory {home / 'z'}" in csrl("list", "~/z").stderr


def test_auto_has_its_own_learner_unless_the_file_names_one(tmp_path):
    def methods(text):
        (path := tmp_path / "auto.toml").write_text(f'episodes = 5\nmethods = ["auto", "csrl"]\n{text}')
        return check_request(**sweep_arguments(document.read(path, ()), path)).methods

    found = methods('env = "CartPole-v1"\ngamma = 0.9')
    assert (found["auto"].learner, found["auto"].selector) == (csrl_jax.AutoDQN(0.9), csrl_jax.Randomised())
    assert (found["csrl"].learner, found["csrl"].selector) == (csrl_jax.DoubleDQN(), csrl_jax.UCB())
    assert methods('env = "CartPole-v1"\nlearner = "Rainbow"')["auto"].learner == csrl_jax.Rainbow()
    assert methods('task = "hiv"')["auto"].learner == csrl_jax.AutoDQN(0.98)
    assert isinstance(methods('task = "recommender"')["auto"].learner, csrl_jax.LinearUCRL)


def test_a_grid_for_the_papers_method_is_told_to_name_it(check):
    text = 'env = "CartPole-v1"\nepisodes = 5\ngrid.learner.value_scale = [1, 2]'
    assert "For the paper's method, name 'csrl'" in check(text=text)
    assert list(check("methods=['csrl']", text=text)["methods"]) == ["csrl"]


TASKS = """
episodes = 20
seeds = 2
env = "doors.py:Doors"
learner = { hidden = [4], replay_size = 256 }

[tasks.low]
reference = 2
env.params.prizes = [1, 1, 1]

[tasks.high]
reference = [10, 20]
seeds = 3
env.params.prizes = [17, 17, 17]
"""


@pytest.mark.slow
def test_several_tasks_keep_a_folder_each_and_are_aggregated(home, tmp_path):
    (home / "tasks.toml").write_text(TASKS)
    done = csrl("run", home / "tasks.toml", "--out", tmp_path)
    assert done.exit_code == 0 and (tmp_path / "aggregate.txt").read_text() in done.stdout
    scores = [float(row["normalised"]) for row in csv.DictReader((tmp_path / "scores.csv").open())]
    assert scores == [0.5, 0.5, 0.7, 0.7, 0.7] and (tmp_path / "aggregate.png").exists()
    assert csrl_jax.load(tmp_path / "high").config["name"] == "high"
    assert "holds a single task's run" in csrl("run", home / "tasks.toml", "--out", tmp_path / "low").stderr


def test_a_task_starts_from_the_rest_of_the_file(check):
    tasks = check("tasks.high.learner.gamma=0.5", "tasks.low.methods=['ssbas', 'csrl']", text=TASKS)["tasks"]
    learners = [task["methods"]["csrl"]["learner"] for task in tasks.values()]
    assert [(x["hidden"], x["gamma"]) for x in learners] == [([4], 0.99), ([4], 0.5)]
    assert [task["runs"] for task in tasks.values()] == [4, 3]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ('tasks."../up".seeds=1', "name is its folder's"),
        ("tasks.LOW.seeds=1", "but for case"),
        ("tasks.low=3", "tasks.low must be a table"),
        ("tasks.high.episode=3", "In [tasks.high]: Unknown key 'episode'"),
        ("tasks.high.out=there", "for the whole file"),
        ("tasks.low.seeds=4", "`seeds` would have no effect"),
        ("tasks.third.seeds=1", "'third' has no reference scores"),
        ("tasks.low.reference=[1, 1]", "two finite numbers"),
        ("tasks.low.grid.learner.gamma=[0.5, 0.9]", "no method in common"),
        ("aggregate.measure=evaluation", "needs `evaluate`"),
        ("aggregate.mesure=final", "Did you mean 'measure'"),
    ],
)
def test_bad_tasks_are_refused_before_training(check, override, message):
    assert message in check(override, text=TASKS)

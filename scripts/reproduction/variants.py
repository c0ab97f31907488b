"""The further experiments of Figure 3, each a change to one of the four tasks."""

from dataclasses import replace

from csrl_jax.loop.methods import Method
from csrl_jax.tasks import education, methods, recommender
from csrl_jax.tasks.task import Preset, Task

THRESHOLDS = {f"csrl T_l={value:g}": value for value in methods.THRESHOLDS if value != 0.05}
_SHARED = ("U", "g2", "e3", "o4")
SUBSETS = {"five, with the best": (*_SHARED, recommender.ORACLE), "five, without it": (*_SHARED, "t3")}


def recommender_variants(preset: Preset) -> Task:
    """The recommender with other values of `c` and `T_l`, and with two sets of five restrictions."""
    task = recommender.task(preset)
    elimination = task.arguments["elimination"]
    chosen = {
        **methods.bonus_sweep(),
        **{
            name: Method(elimination=elimination.replace(threshold=value))
            for name, value in THRESHOLDS.items()
        },
        **{name: Method(only=names) for name, names in SUBSETS.items()},
    }
    return replace(task, name="recommender-variants", arguments={**task.arguments, "methods": chosen})


def long_education(preset: Preset) -> Task:
    """Education for four times as long, to see whether the unconstrained learners catch up."""
    task = education.task(preset)
    names = ("csrl", "csrl-tuned", "unconstrained", "unconstrained-tuned", "overconstrained")
    changes = {
        "methods": {name: method for name, method in task.arguments["methods"].items() if name in names},
        "episodes": 4 * task.arguments["episodes"],
    }
    return replace(
        task, name="education-long", window=4 * task.window, arguments={**task.arguments, **changes}
    )

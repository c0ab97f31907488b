"""Reproduce the experiment of Wang, Zhou and Gu (2021)."""

from csrl_jax import commands, files
from csrl_jax.figures import flags
from csrl_jax.figures import lsvi as figure
from csrl_jax.results.plots import save_figure
from csrl_jax.tasks import lsvi
from csrl_jax.tasks.task import Preset


def main(
    preset: flags.PresetFlag = Preset.QUICK,
    seeds: flags.SeedsFlag = None,
    out: flags.OutFlag = None,
    only: flags.OnlyFlag = None,
) -> None:
    """Plot the regret of LSVI-UCB beside its variants, `batch` and `rare`, and against switches used.

    The quick and paper presets both have the paper's size.
    """
    out, wanted = flags.directory(out, preset), flags.parts(only, figure.VARIANTS)
    parts = {
        part: figure.runs_of(lsvi.task(preset, part).run(out, seeds=seeds), lsvi.optimal_value())
        for part in (lsvi.BASELINE, *wanted)
    }
    table = figure.table({name: runs for settings in parts.values() for name, runs in settings.items()})
    with files.replacing(out / "lsvi.csv") as scratch:
        table.to_csv(scratch, float_format="%.4f")
    save_figure(figure.draw(parts.pop(lsvi.BASELINE), parts, preset), out / "lsvi.png")
    print(table.round({"regret": 3, "q20": 3, "q80": 3, "switches": 1}).to_string())
    print(f"Wrote {out / 'lsvi.png'} and {out / 'lsvi.csv'}.")


if __name__ == "__main__":
    commands.run_script(main)

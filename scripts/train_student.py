"""Train the education task's student on the ASSISTments data."""

import sys
from pathlib import Path
from typing import Annotated

import typer

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from envs_jax import _weights
from scripts.student.assistments import read_histories
from scripts.student.training import auc, train


def main(
    data: Annotated[Path, typer.Argument(help="Directory with builder_train.csv and builder_test.csv.")],
    out: Annotated[Path, typer.Option(dir_okay=False, help="Where to write the weights.")] = (
        _weights.DIRECTORY / "student.npz"
    ),
    seed: Annotated[int, typer.Option(min=0, help="Seeds the weights, the split and the order.")] = 0,
    units: Annotated[int, typer.Option(min=1, help="Size of the LSTM.")] = 200,
    max_epochs: Annotated[int, typer.Option(min=1, help="Stop here if validation has not stopped it.")] = 20,
) -> None:
    """Train the student and report its test AUC. Run derive_graphs.py afterwards."""
    try:
        training = read_histories(data / "builder_train.csv")
        test = read_histories(data / "builder_test.csv")
        out.parent.mkdir(parents=True, exist_ok=True)
        student = train(
            training,
            seed=seed,
            units=units,
            max_epochs=max_epochs,
            on_epoch=lambda epoch, score: typer.echo(f"epoch {epoch}: validation AUC {score:.4f}"),
        )
        _weights.save(out, student._asdict())
        typer.echo(f"Wrote {out}. Test AUC {auc(student, test):.4f}")
    except (OSError, ValueError) as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(1) from error


if __name__ == "__main__":
    typer.run(main)

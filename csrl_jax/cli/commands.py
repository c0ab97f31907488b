"""A function as a command, with plain messages."""

import contextlib
import functools
import sys
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

from csrl_jax.base.errors import InputError
from csrl_jax.base.inputs import as_path


@contextlib.contextmanager
def plain_messages() -> Iterator[None]:
    """Print bad input, warnings and Ctrl-C as a line each, with no traceback."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: print(f"Warning: {message}", file=sys.stderr)
        try:
            yield
        except InputError as error:
            print(f"Error: {error}", file=sys.stderr)
            raise SystemExit(2) from None
        except KeyboardInterrupt:
            print("Stopped. The same command goes on from the last checkpoint.", file=sys.stderr)
            raise SystemExit(130) from None


def as_command(function: Callable[..., None]) -> Callable[..., None]:
    """`function` with plain messages, and with `~` expanded in its paths, which a shell may have left."""

    @functools.wraps(function)
    def command(**options: object) -> None:
        with plain_messages():
            function(**{key: as_path(x) if isinstance(x, Path) else x for key, x in options.items()})

    return command

"""What the commands share."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import click

F = TypeVar("F", bound=Callable[..., Any])


class BadInput(click.ClickException):
    exit_code = 2


def run_arguments(command: F) -> F:
    attempt = click.option("--attempt", type=int, help="By default the last, with those that it resumes.")
    rank = click.option("--rank", type=int, help="By default the lowest.")
    return click.argument("run_dir", type=click.Path(path_type=Path))(rank(attempt(command)))


def output_option(**options: Any) -> Callable[[F], F]:
    return click.option("--output", "-o", type=click.Path(dir_okay=False, path_type=Path), **options)


@contextmanager
def refusing(output: Path | None = None) -> Iterator[None]:
    """Turns a wrong setting, a run that cannot be read or a file that cannot be written into a message."""
    try:
        yield
    except OSError as error:
        message = f"{output} cannot be written: {error.strerror}." if error.errno and output else str(error)
        raise BadInput(message) from None
    except (ValueError, ImportError) as error:
        raise BadInput(str(error)) from None

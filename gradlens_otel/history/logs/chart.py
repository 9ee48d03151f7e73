"""A chart that Weights & Biases exported, whose columns are called "run - figure"."""

from collections.abc import Collection

from gradlens_otel.history.logs.columns import WantedColumns
from gradlens_otel.history.logs.names import TRAINING, is_held_out, words


def runs_of(header: Collection[str], names: WantedColumns) -> dict[str, dict[str, str]]:
    """For each run that can be judged, the figure in each of its columns. Empty for any other table."""
    shared = {column: column for column in header if column and " - " not in column}
    runs: dict[str, dict[str, str]] = {}
    for column in header:
        run, _, figure = column.rpartition(" - ")
        if run and not figure.endswith(("__MIN", "__MAX")):
            runs.setdefault(run, {})[column] = figure
    splits = any(len(words(run)) == 1 and (is_held_out(run) or run.lower() in TRAINING) for run in runs)
    if not any(column.endswith("__MIN") for column in header) and (len(runs) < 2 or splits):
        return {}
    runs = {run: own for run, own in runs.items() if names.judges(own)}
    named = {given.strip().casefold() for given in names.given.values()}
    chosen = {run: own for run, own in runs.items() if any(column.casefold() in named for column in own)}
    return {run: own | shared for run, own in (chosen or runs).items()}

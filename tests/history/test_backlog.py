import numpy as np
import pytest

from gradlens_otel.history.store.batch import Attempt, Batch
from gradlens_otel.history.store.reader import Reader
from gradlens_otel.history.store.tables import StepTable
from gradlens_otel.history.store.writer import Writer


@pytest.mark.parametrize(("rows", "together"), [(2000, 25), (10_000, 1), (30_000, 3), (300, 1)])
def test_a_backlog_and_its_journal_stay_under_the_cap_and_keep_the_extremes(tmp_path, rows, together):
    attempt, random, sizes = (
        Attempt("run", 0, 1, "host", "1", "", 0, 0, first_step=0),
        np.random.default_rng(0),
        [],
    )
    writer = Writer(tmp_path / "rank-0.sqlite", 2e6, attempt, [])
    writer.db.set_trace_callback(
        lambda _: sizes.append(sum(file.stat().st_size for file in tmp_path.iterdir()))
    )
    names, values = tuple("abcdefg"), random.random((7, 150_000))
    tables = [
        (
            "steps",
            StepTable(names, np.arange(start, start + rows, 1.0), values[:, start : start + rows].copy()),
        )
        for start in range(0, 150_000, rows)
    ]
    for start in range(0, len(tables), together):
        writer.write(Batch(attempt, tables[start : start + together]))
    writer.close()
    assert 1e6 < max(sizes) < 2e6
    [(_, stored)] = Reader(writer.path).parts("steps", thinned=True)
    assert stored.column("a").max() == values[0].max()
    assert len(set(stored.steps)) == len(stored.steps)

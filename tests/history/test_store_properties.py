"""The store against a plain list of what it was given."""

import contextlib
import math
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

import gradlens_otel as gl
from gradlens_otel.history.store.batch import Attempt, Batch
from gradlens_otel.history.store.tables import StepTable
from gradlens_otel.history.store.writer import Writer

ATTEMPT = Attempt("a", 0, 1, "host", "0.1.0", "shape", 0.0, 0.0, "finished", first_step=1)


def seeded(examples):
    return settings(max_examples=examples, derandomize=True, deadline=None, database=None)


def batches(sizes):
    """Each is a noisy loss, with one figure of any kind somewhere in it."""
    return st.lists(
        st.tuples(st.sampled_from(sizes), st.floats(), st.integers(0, 10**6)), min_size=1, max_size=80
    )


@contextlib.contextmanager
def written(batches, limit=1e9):
    """Gives the file, the losses in it, and the largest size that it had."""
    with tempfile.TemporaryDirectory() as folder:
        file, losses, largest = Path(folder, "rank-0.sqlite"), np.empty(0), 0
        with contextlib.closing(Writer(file, limit, ATTEMPT, [])) as writer:
            writer.db.execute("PRAGMA synchronous = OFF")
            for size, figure, seed in batches:
                values = np.random.default_rng(seed).lognormal(size=(1, size))
                values[0, seed % size] = figure
                table = StepTable(("loss",), len(losses) + np.arange(1.0, size + 1), values)
                losses = np.append(losses, values)
                writer.write(Batch(replace(ATTEMPT, last_step=len(losses)), [("steps", table)]))
                largest = max(largest, file.stat().st_size)
        yield file, losses, largest


@seeded(30)
@given(batches([1, 2, 50, 4095, 4096]))
def test_any_figures_in_any_batches_come_back_exactly(batches):
    with written(batches) as (file, losses, _):
        steps = gl.open_run(file.parent).steps()
    np.testing.assert_array_equal(steps["step"], np.arange(1, len(losses) + 1))
    np.testing.assert_array_equal(steps["loss"], losses)


@seeded(25)
@given(batches([1, 700, 9000, 40_000]), st.sampled_from([2e5, 1e6]))
def test_thinning_keeps_the_limit_the_ends_and_the_extremes_and_invents_nothing(batches, limit):
    with written(batches, limit) as (file, losses, largest):
        steps = gl.open_run(file.parent).steps()
    assert largest <= limit
    assert (np.diff(steps["step"]) > 0).all()
    assert steps["step"][[0, -1]].tolist() == [1, len(losses)]
    np.testing.assert_array_equal(steps["loss"], losses[steps["step"] - 1])
    kept, given = (one[np.isfinite(one)] for one in (steps["loss"], losses))
    assert kept.max(initial=-math.inf) == given.max(initial=-math.inf)
    assert kept.min(initial=math.inf) == given.min(initial=math.inf)
    assert (len(kept) < len(steps["loss"])) == (len(given) < len(losses))


@seeded(100)
@given(st.integers(0, 10**6), st.binary(min_size=1, max_size=40))
def test_a_damaged_file_gives_true_figures_or_is_refused(place, scrap):
    with written([(5000, 1.0, 0), (20, 1.0, 1)]) as (file, losses, _):
        content = bytearray(file.read_bytes())
        used = np.flatnonzero(np.frombuffer(content, np.uint8))  # most of a small file is empty
        start = used[place % len(used)]
        content[start : start + len(scrap)] = scrap
        file.write_bytes(content)
        with contextlib.suppress(gl.StoreError):
            steps = gl.open_run(file.parent).steps()
            if len(steps["step"]) and "loss" in steps:
                np.testing.assert_array_equal(steps["loss"], losses[steps["step"] - 1])

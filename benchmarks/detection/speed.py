"""What judging costs, in CPU time: a live step, and a row of a log."""

import json
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np

from benchmarks.detection.healthy import generate
from gradlens_otel.cli.replayed import of_log
from gradlens_otel.detectors.detection import Detection
from gradlens_otel.history.logs import Log
from gradlens_otel.records import Layers, Sample

_ROWS = 50_000


def observe_microseconds(layers: int) -> float:
    """For a sample with all that a live run has on every step."""
    samples, rng = list(generate("warm-up", _ROWS, 0)), np.random.default_rng(0)
    names = tuple(f"blocks.{index}" for index in range(layers))
    shares = rng.uniform(0.5, 1, (100, layers)) / np.sqrt(layers)
    for sample in samples:
        sample.gradients = Layers(names, shares[sample.step % 100] * sample.gradient_norm)
        sample.step_seconds, sample.time, sample.gradient_cosine = 0.1, sample.step / 10, 0.0
    with np.errstate(all="ignore"):  # once for a batch, as the worker does
        return _seconds(lambda: list(map(Detection().observe_quietly, samples))) / _ROWS * 1e6


def replay_rates() -> dict[str, float]:
    """Rows a second, read and judged, by format."""
    rows = [_row(sample) for sample in generate("warm-up", _ROWS, 0)]
    table = "\n".join(",".join(map(str, cells)) for cells in [rows[0], *(row.values() for row in rows)])
    texts = {
        "CSV": table,
        "CSV with decimal commas": table.replace(",", ";").replace(".", ","),
        "JSON Lines": "\n".join(map(json.dumps, rows)),
        "trainer_state.json": json.dumps({"log_history": rows}, indent=2),
    }
    with tempfile.TemporaryDirectory() as folder:
        paths = {name: Path(folder, name) for name in texts}
        for name, text in texts.items():
            paths[name].write_text(text, encoding="utf-8")
        paths["TensorBoard"] = _write_events(Path(folder, "events"), rows)
        return {
            name: _ROWS / _seconds(lambda path=path: of_log(Log(path), Detection))
            for name, path in paths.items()
        }


def _row(sample: Sample) -> dict[str, float | None]:
    figures = (sample.step, sample.loss, sample.gradient_norm, sample.learning_rate)
    return dict(zip(("step", "loss", "grad_norm", "learning_rate"), figures, strict=True))


def _write_events(path: Path, rows: Iterable[dict[str, float | None]]) -> Path:
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

    with path.open("wb") as file:
        writer = RecordWriter(file)
        writer.write(Event(file_version="brain.Event:2").SerializeToString())
        for row in rows:
            for tag in ("loss", "grad_norm", "learning_rate"):
                summary = {"value": [{"tag": tag, "simple_value": row[tag]}]}
                writer.write(Event(step=row["step"], summary=summary).SerializeToString())
    return path


def _seconds(work: Callable[[], object]) -> float:
    """The median of three runs."""
    spent = []
    for _ in range(3):
        start = time.process_time()
        work()
        spent.append(time.process_time() - start)
    return sorted(spent)[1]

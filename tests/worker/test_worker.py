import gradlens_otel as gl
from gradlens_otel.worker.live_detection import LiveDetection
from gradlens_otel.worker.storing import feeder
from tests.support.tools import wait_for
from tests.support.training import mlp, train, watch


def test_steps_still_reach_the_store_while_the_workers_other_duties_fail(monkeypatch):
    monkeypatch.setattr(feeder, "BATCH_SECONDS", 0.05)
    monkeypatch.setattr(LiveDetection, "tick", lambda *_: 1 / 0)
    model = mlp()
    with watch(model, store=True) as monitor:
        train(model, monitor, 10)
        wait_for(lambda: len(gl.open_run(monitor.directory).steps()["step"]) == 10)

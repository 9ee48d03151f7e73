"""A message names a cause or a layer only when the evidence singles that one out."""

import numpy as np
import pytest

import gradlens_otel as gl
from gradlens_otel.detectors.detection import Detection
from gradlens_otel.detectors.evidence import Evidence
from gradlens_otel.diagnosis.explanation import explain
from gradlens_otel.records import Origin
from tests.detectors import runs
from tests.detectors.runs import assign, during, healthy, only, scale_layers
from tests.support.classifier import Classifier, serious
from tests.support.stored import stored
from tests.support.training import watch


@pytest.mark.parametrize("set_to_none", [True, False])
def test_a_loop_that_clears_its_gradients_is_not_told_to(set_to_none, tmp_path):
    job = Classifier()
    job.clear = lambda: job.optimizer.zero_grad(set_to_none)
    with stored(job.model, tmp_path) as monitor:
        job.train(monitor, 300, lambda logits: -0.05 * logits.square().mean())
    run = gl.open_run(monitor.directory)
    assert np.nanmedian(run.steps()["gradient_cosine"][-100:]) > 0.95
    assert [one.kind for one in run.incidents() if one.severity == "critical"] == ["exploding_gradients"]
    for told in (run.explain(), monitor.explain()):
        assert "zero_grad" not in str(told)


def test_a_loop_that_stops_clearing_them_is():
    job = Classifier(rate=1e-5)
    with watch(job.model) as monitor:
        job.train(monitor, 100)
        job.clear = lambda: None
        job.train(monitor, 60)
    [told] = monitor.explain()
    assert ("zero_grad()" in told.incident.message, told.cause) == (True, "gradients_not_cleared")


@pytest.mark.parametrize("seed", range(3))
def test_no_layer_is_named_when_the_whole_loss_is_scaled(seed):
    job = Classifier(seed)
    with watch(job.model) as monitor:
        job.train(monitor, 150)
        job.train(monitor, 10, factor=100)
    [told] = monitor.explain()
    assert (told.incident.kind, told.incident.layer, told.first_layer) == ("exploding_gradients", None, None)
    assert "layer" not in told.incident.message


@pytest.mark.parametrize(("factors", "layer"), [((1, 1, 1, 1), None), ((0, 1, 0, 0), "blocks.0")])
def test_a_creep_names_a_layer_only_if_it_grew_alone(factors, layer):
    run = healthy(3000, live=True)
    scale_layers(run, 1, 1, 1, 3)
    for sample, growth in zip(during(run, 500), np.geomspace(1, 3000, 2501), strict=True):
        scale_layers([sample], *growth ** np.array(factors))
    assert only(run, "exploding_gradients", "critical").layer == layer


def test_layers_do_not_vanish_because_another_exploded():
    run = healthy(2500, live=True)
    scale_layers(during(run, 300), 1, 1, 1, 1e5)
    incident = only(run, "exploding_gradients", "critical")
    assert (incident.layer, incident.resolved_step < 2000) == ("head", True)
    assert runs.serious(run, exploding_gradients=False) == []


def test_a_loss_of_zero_is_called_what_it_is():
    run = healthy(1500)
    assign(run, loss=0.0)
    assign(during(run, 200), gradient_norm=0.0)
    assert runs.serious(run, loss_plateau=False) == []

    job = Classifier()
    with watch(job.model) as monitor:
        job.train(monitor, 400)
        job.train(monitor, 700, factor=0)
    [incident] = serious(monitor.incidents())
    assert (incident.kind, incident.resolved_step) == ("loss_collapse", None)
    assert "to 0 at step 401; check that batches still hold labels" in incident.message
    assert monitor.explain()[0].cause == "unknown"


@pytest.mark.parametrize(
    ("factors", "words"),
    [
        ((200, 1400, 290, 290), None),
        ((20, 20, 20, 400), None),
        ((900, 900, 10, 10), None),
        ((100, 100, 1, 1), "those of blocks.0 were"),
        ((1, 1, 1, 100), "while the other layers kept theirs"),
    ],
)
def test_a_layer_is_named_only_if_others_kept_still(factors, words):
    run = healthy(live=True)
    scale_layers(during(run, 400), *factors)
    incident = only(run, "exploding_gradients", "critical")
    assert (incident.layer is None, (words or "usual size by step 404.") in incident.message) == (
        not words,
        True,
    )


def test_layers_that_moved_in_one_step_did_so_together():
    job = Classifier()
    with watch(job.model) as monitor:
        job.train(monitor, 150)
        job.model[2].register_full_backward_pre_hook(lambda module, gradients: (gradients[0] * 1e3,))
        job.train(monitor, 10)
    [told] = monitor.explain()
    assert "The gradients of 2 of the 4 layers moved together, at step 151." in told.evidence
    assert told.first_layer == "2"


@pytest.mark.parametrize("frozen_from", [1, 100, None])
def test_a_fall_after_layers_are_unfrozen_is_no_collapse(frozen_from):
    run = healthy(live=True)
    for sample in during(run, frozen_from, 399) if frozen_from else ():
        sample.gradients = runs.layers(sample.gradients.values[-1], names=("head",))
    runs.scale(during(run, 420), "loss", 0.3)
    assert [one.kind for one in runs.serious(run)] == ([] if frozen_from else ["loss_collapse"])


@pytest.mark.parametrize("in_a_step", [True, False])
def test_nan_in_running_statistics_is_called_that_and_put_down_to_a_batch(in_a_step):
    run, detection, origin = healthy(300, live=True), Detection(), Origin("statistics", "norm")
    assign(during(run, 200, 200), loss=np.nan)
    if in_a_step:
        assign(during(run, 201), nonfinite_weights=True)
        run[200].origin = origin
    runs.judged(run if in_a_step else run[:205], detection)
    if not in_a_step:
        detection.weights_not_finite(origin)
    [incident] = detection.incidents()
    assert (incident.severity, incident.layer, incident.resolved_step) == ("critical", "norm", None)
    told = explain(Evidence(incident, detection.incident_tracker.facts_of(incident), {}))
    assert (told.cause, "running statistics" in told.outlook_summary) == ("bad_batch", True)
    assert "Running statistics hold NaN" in incident.message
    assert "evaluation and checkpoints are ruined" in incident.message
    detection.weights_not_finite(Origin("weight", "head"))
    assert detection.incidents()[0].message.startswith("The weights hold NaN")

"""Quick forms of benchmarks/detection."""

import numpy as np
import pytest

from benchmarks.detection.healthy import KINDS, generate
from benchmarks.detection.published import RULES
from benchmarks.detection.scoring import OURS, score_healthy, score_logs
from tests.detectors.runs import during, healthy, judged, scale


def pages(samples):
    return [incident for incident in judged(samples) if incident.severity == "critical"]


@pytest.mark.parametrize("kind", KINDS)
def test_healthy_runs_do_not_page(kind):
    assert [page for seed in range(12) for page in pages(generate(kind, 4000, seed))] == []


def test_a_first_loss_that_is_near_zero_by_chance_is_no_measure():
    run = list(generate("negative loss", 10_000, 51))[:100]
    assert 0 < run[0].loss < min(one.loss for one in run[1:20]) / 4
    assert pages(run) == []


@pytest.mark.parametrize("kind", KINDS)
def test_the_same_runs_page_once_they_blow_up(kind):
    for seed in range(4):
        run = list(generate(kind, 2000, seed))
        ruined = 10 * max(abs(sample.loss) for sample in run[:20])
        for sample in during(run, 1500):
            sample.loss += ruined
        assert [page.detected_step for page in pages(run)] == [pytest.approx(1505, abs=5)]


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_a_million_healthy_steps_do_not_page(kind):
    assert score_healthy(kind, 1_000_000, 0)[OURS] == 0


def test_published_rules_fire_where_their_definitions_say():
    values = np.tile([1.0, 1.01], 150)
    values[200:210] = 10
    first = {name: int(np.argmax(rule(values, values))) for name, rule in RULES.items()}
    assert first == {"ZClip": 200, "OLMo-core": 200, "Lightning": 200, "llm-foundry": 204, "after Marin": 204}


def test_scoring_counts_misses_and_false_pages(tmp_path):
    run = healthy()
    scale(during(run, 400, 420), "loss", 5)
    (tmp_path / "a.csv").write_text("step,loss\n" + "".join(f"{one.step},{one.loss}\n" for one in run))
    labels = ["critical\t400\t", "critical\t390\t", "calm\t\t", "warning\t400\tslowdown: no"]
    (tmp_path / "labels.tsv").write_text(
        "file\tlabel\tstep\tnote\n" + "".join(f"a.csv\t{x}\n" for x in labels)
    )
    counts, wrong = score_logs(tmp_path)
    assert [counts[OURS, outcome] for outcome in ("caught", "false", "warned")] == [1, 1, 0]
    assert len(wrong) == 3

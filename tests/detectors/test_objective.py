"""The objective, the user's limits, and runs whose loss is not what is minimised."""

import json
import math

import numpy as np
import pytest

from gradlens_otel import SettingError
from gradlens_otel.detectors.detection import Detection
from gradlens_otel.detectors.task import TaskSettings
from gradlens_otel.history.logs.names import is_held_out
from gradlens_otel.records import Sample
from tests.detectors.runs import assign, during, healthy, scale, serious


def with_metric(samples, name, values, every=1):
    """As `log_metrics` gives it, after its step."""
    for sample in samples:
        yield sample
        if sample.step % every == 0:
            yield Sample(sample.step, custom={name: float(values(sample.step))})


def kinds(samples, **goal):
    return [
        (one.kind, one.severity) for one in serious(samples, Detection(task_settings=TaskSettings(**goal)))
    ]


@pytest.mark.parametrize(
    ("names", "training", "objective"),
    [
        ("eval_runtime eval_loss eval_accuracy", "supervised", "eval_loss"),
        ("val/box_loss val/loss", "supervised", "val/loss"),
        ("Loss/Validation", "supervised", "Loss/Validation"),
        ("rewards/chosen rewards/margins", "supervised", None),
        ("reward_std rewards/length/mean reward", "reinforcement", "reward"),
        ("rollout/ep_len_mean rollout/ep_rew_mean train/critic_loss", "reinforcement", "rollout/ep_rew_mean"),
        ("charts/episodic_return", "reinforcement", "charts/episodic_return"),
        ("g_loss d_loss", "adversarial", None),
    ],
)
def test_names_show_the_kind_and_the_objective(names, training, objective):
    detection = Detection()
    detection.observe(Sample(1, 1.0, custom=dict.fromkeys(names.split(), 1.0)))
    assert (detection.training, detection.objective) == (training, objective)


@pytest.mark.parametrize("every", [1, 20])
@pytest.mark.parametrize("start", [0.1, -1200])
def test_a_reward_that_is_lost_warns_and_one_that_is_only_noisy_does_not(start, every):
    rng, span = np.random.default_rng(0), max(0.8, -0.8 * start)

    def reward(step, falls_at):
        share = min(1, step / 300) if step < falls_at else 0.1
        return start + span * (share + rng.normal(0, 0.1))

    assert kinds(with_metric(healthy(1000), "return", lambda step: reward(step, math.inf), every)) == []
    (found,) = serious(with_metric(healthy(1000), "return", lambda step: reward(step, 600), every))
    assert (found.kind, 300 <= found.step < 600 < found.detected_step < 850) == ("objective_decline", True)


def test_overfitting_names_the_best_step_and_its_own_checkpoint_also_after_a_resume():
    detection, run = Detection(), healthy(1000)
    scale(run, "loss", np.linspace(1, 0.3, 1000))
    for sample in with_metric(run, "val_loss", lambda step: 2 + ((step - 300) / 500) ** 2, 100):
        detection.observe(sample)
        if sample.custom:
            detection.checkpoint(sample.step, f"at-{sample.step}.pt", sample.step)
        if sample.custom and sample.step == 400:
            state, detection = json.loads(json.dumps(detection.state())), Detection()
            detection.resume(state, 401, known=True)
    (found,) = serious([], detection)
    assert (found.kind, found.step, found.checkpoint_path) == ("overfitting", 300, "at-300.pt")
    assert found.message.startswith("val_loss was best at step 300, at 2,")


def test_the_users_objective_outranks_a_held_out_loss():
    run = healthy(1000)
    scale(run, "loss", np.linspace(1, 0.3, 1000))
    for sample in run[49::50]:
        sample.custom = {"val_loss": 1 + abs(sample.step - 200) / 400, "val_acc": sample.step / 1100}
    assert (kinds(run), kinds(run, objective="val_acc")) == ([("overfitting", "warning")], [])


def test_limits_open_at_once_and_a_lasting_warning_neither_holds_nor_hides_a_critical_one():
    run = healthy(400)
    for sample in run:
        sample.custom = {
            "kl": 0.3 if sample.step >= 100 else 0.1,
            "entropy": float(sample.step not in (150, 300)),
        }
    limits = {"kl": {"above": 0.2}, "entropy": {"below": "5e-2", "severity": "critical"}}
    found = serious(run, Detection(task_settings=TaskSettings(limits=limits)))
    assert [(one.severity, one.step, one.resolved_step) for one in found] == [
        ("warning", 100, 150),
        ("critical", 150, 180),
        ("warning", 100, 300),
        ("critical", 300, 330),
        ("warning", 100, None),
    ]
    assert [one.message for one in found[:2]] == [
        "kl went above 0.2, to 0.3, at step 100.",
        "entropy went below 0.05, to 0, at step 150.",
    ]


@pytest.mark.parametrize(
    ("task", "cause"),
    [
        ({"objective": "elo"}, "direction"),
        ({"limits": {"kl": 0.2}}, "must be a table"),
        ({"limits": {"kl": {"abov": 1}}}, "Did you mean 'above'"),
        ({"limits": {"kl": {"above": True}}}, "must be a number"),
        ({"limits": {"kl": {"above": 1, "severity": "page"}}}, "severity"),
        ({"limits": {"kl": {"severity": "critical"}}}, "needs above or below"),
        ({"limits": {"kl": {"above": 1, "below": 2}}}, "every value"),
    ],
)
def test_a_wrong_task_is_refused_with_its_cause(task, cause):
    with pytest.raises(SettingError, match=cause):
        TaskSettings(**task)


@pytest.mark.parametrize(
    ("name", "held_out"),
    [("val_loss", True), ("testing/loss", True), ("valid1_loss", True), ("validity_loss", False)],
)
def test_a_log_and_a_live_run_agree_on_what_is_held_out(name, held_out):
    detection = Detection()
    detection.observe(Sample(1, 1.0, custom={name: 1.0}))
    assert (detection.objective == name, is_held_out(name)) == (held_out, held_out)


@pytest.mark.parametrize("training", ["reinforcement", "adversarial"])
def test_growth_with_the_return_is_quiet_while_a_leap_a_runaway_and_nan_page(training):
    def run(figure=None, factor=1):
        samples = healthy(1200)
        for name in ("loss", "gradient_norm"):
            scale(samples, name, np.geomspace(1, 100, 1200) * (1 + 4 * (np.arange(1200) // 20 % 5 == 0)))
        if figure:
            scale(during(samples, 801), figure, factor)
        return samples

    assert "critical" in dict(kinds(run())).values()
    assert kinds(run(), training=training) == []
    assert kinds(run("gradient_norm", 1000), training=training) == [("exploding_gradients", "critical")]
    assert kinds(run("loss", -np.geomspace(1, 1e4, 400)), training=training) == [
        ("loss_divergence", "critical")
    ]
    assert kinds(run("loss", math.nan), training=training) == [("nonfinite", "critical")]


def test_an_annealed_loss_may_climb_gently_but_not_jump_or_pass_its_start():
    def run(factor):
        samples = healthy(1200)
        scale(during(samples, 401), "loss", factor)
        for sample in samples:
            sample.custom = {"kl_weight": sample.step / 1200}
        return samples

    page = [("loss_divergence", "critical")]
    assert kinds(run(np.linspace(1, 2.2, 800))) == []
    assert kinds(run(np.linspace(1, 2.2, 800)), training="supervised") == page
    assert kinds(run(2.2)) == kinds(run(np.linspace(1, 6, 800))) == page


def test_gradients_may_grow_for_as_long_as_a_density_sharpens():
    run = healthy(2000)
    for sample in run:
        sample.loss -= 2 + sample.step / 300
    scale(run, "gradient_norm", np.geomspace(1, 300, 2000))
    assert kinds(run) == []


@pytest.mark.parametrize(("fall", "pages"), [(1, True), (1e-4, False)])
def test_a_log_whose_loss_and_norm_become_zero_pages_unless_it_was_fitted(fall, pages):
    run = healthy(100)
    scale(run, "loss", np.geomspace(1, fall, 100))
    assign(during(run, 80), loss=0.0, gradient_norm=0.0)
    assert (("nonfinite", "critical") in kinds(run)) == pages


@pytest.mark.parametrize(
    ("losses", "found"),
    [
        ([1.5 * 1.3**row for row in range(13)], ["loss_divergence"]),
        ([1.5, 9, 8, 7.5, 7, 6.5, 6.2, 4, 2, 1.4, 1.2, 1.1], []),
        ([3, *([3.1, 40, 2.9, 3, 90] * 40)], ["loss_divergence"]),
        ([0.5 - 1.5**row / 10 for row in range(50)], ["loss_divergence"]),
        ([4.6 + 0.003 * (row % 3) for row in range(70)], ["loss_plateau"]),
        ([4.6, *(1.6 + 0.003 * (row % 3) for row in range(70))], []),
    ],
    ids=["climbs", "early bump", "bursts", "sinks", "flat", "learnt at once"],
)
def test_short_and_sparse_logs(losses, found):
    assert [kind for kind, _ in kinds(Sample(200 * row, loss) for row, loss in enumerate(losses))] == found


def test_a_fall_as_an_epoch_begins_is_no_collapse():
    def run(epoch_length):
        samples = healthy(700)
        scale(during(samples, 401), "loss", 0.4)
        for sample in samples:
            sample.custom = {"epoch": sample.step / epoch_length}
        return samples

    assert (kinds(run(400)), kinds(run(300))) == ([], [("loss_collapse", "warning")])


def test_the_first_reward_of_a_sparse_task_is_no_explosion():
    run = healthy(600)
    scale(run, "loss", 1e-3)
    scale(run, "gradient_norm", 0.02)
    assign(during(run, 400, 480), loss=2500.0, gradient_norm=400.0)
    assert kinds(run, training="reinforcement") == []
    assign(during(run, 400, 480), loss=2e-3)
    assert kinds(run, training="reinforcement") == [("exploding_gradients", "critical")]


def evaluated(*values, every=50, name="eval_loss"):
    detection = Detection()
    serious(
        with_metric(healthy(every * len(values)), name, lambda step: values[step // every - 1], every),
        detection,
    )
    detection.end()
    return [one for one in detection.incidents() if one.severity != "info"]


@pytest.mark.parametrize(
    ("values", "best"),
    [
        ((0.61, 0.66, 0.75), 1),
        ((1.4, 0.9, 0.95, 1.05), 2),
        ((0.9, 0.7, 0.95), 2),
        ((2.0, 1.2, 0.8, 0.7, 0.72, 0.76, 0.8, 0.86, 0.9, 0.97), 4),
    ],
)
def test_a_few_evaluations_are_enough_for_overfitting(values, best):
    (found,) = evaluated(*values)
    assert (found.kind, found.step, found.resolved_step) == ("overfitting", 50 * best, None)
    assert f"best at step {50 * best}, at {values[best - 1]:g}," in found.message


@pytest.mark.parametrize(
    "values", [(1.2, 1.6, 0.9, 0.8), (0.9, 0.7, 0.72, 0.75), (0.9, 0.8, 0.7), (0.9, 0.7, 0.8)]
)
def test_a_blip_or_a_slight_rise_among_a_few_evaluations_is_none(values):
    assert evaluated(*values) == []


def test_among_many_evaluations_the_best_logged_value_is_named():
    values = [1 + abs(place - 60) / 100 for place in range(160)]
    values[51] = 0.97
    (found,) = evaluated(*values, every=5)
    assert "best at step 260, at 0.97," in found.message


@pytest.mark.parametrize("values", [(math.nan,), (math.nan,) * 4, (0.9, 0.8, math.inf, math.nan)])
def test_an_evaluation_that_is_not_finite_warns(values):
    (found,) = evaluated(*values)
    assert (found.kind, found.severity) == ("setup_mistake", "warning")
    assert "eval_loss has not been finite" in found.message


def test_nan_that_stands_for_no_evaluation_is_no_trouble():
    run = healthy(300)
    for sample in run:
        sample.custom = {"eval_loss": math.nan if sample.step % 100 else 100 / sample.step}
    assert serious(run) == []


@pytest.mark.parametrize(("silent_from", "reward", "warns"), [(1, 0, True), (300, 0, True), (300, 1, False)])
def test_a_policy_with_no_gradient_warns_unless_it_has_solved_its_task(silent_from, reward, warns):
    run = healthy()
    assign(during(run, silent_from), loss=0.0, gradient_norm=0.0)
    for sample in run:
        sample.custom = {"reward": reward * min(1.0, sample.step / 250)}
    assert kinds(run) == [("not_learning", "warning")] * warns


def weighted(weight, logged, task_grows=False, seed=0):
    rng, run = np.random.default_rng(seed), healthy(1200)
    for sample in run:
        task = sample.loss * (1 + task_grows * max(0, sample.step - 500) / 100)
        figures = {"task": task, "extra": 4 * rng.lognormal(0, 0.05), "w": weight(sample.step)}
        figures["other_loss"] = rng.lognormal(0, 0.05)
        sample.loss, sample.custom = (
            task + figures["w"] * figures["extra"],
            {one: figures[one] for one in logged},
        )
    return kinds(run)


WEIGHTS = {
    "line": lambda step: min(1, max(0, (step - 400) / 300)),
    "cosine": lambda step: (1 - math.cos(math.pi * min(1, max(0, (step - 400) / 600)))) / 2,
    "steep": lambda step: min(1, max(0, (step - 400) / 100)),
    "switch": lambda step: float(step > 600),
}


@pytest.mark.parametrize("weight", WEIGHTS)
def test_a_raised_weight_pages_only_if_a_part_rises_or_the_parts_do_not_add_up(weight):
    page = [("loss_divergence", "critical")]
    assert weighted(WEIGHTS[weight], ["task", "extra", "w", "other_loss"]) == []
    assert weighted(WEIGHTS[weight], ["task", "extra"]) == []
    assert weighted(WEIGHTS[weight], ["task", "extra", "w"], task_grows=True) == page
    assert weighted(WEIGHTS[weight], ["other_loss", "w"]) == page


def test_a_constant_called_beta_excuses_no_rise():
    run = healthy(1200)
    scale(during(run, 400), "loss", np.linspace(1, 2, 801))
    assign(run, custom={"beta": 0.9})
    assert kinds(run) == [("loss_divergence", "critical")]

"""Steps, several losses and other figures, in the tables that frameworks write."""

import json
import math

import pandas as pd
import pytest

from gradlens_otel.history.logs import Log, Restarts


@pytest.fixture
def read(tmp_path):
    def samples(content, name="log.csv", **options):
        (tmp_path / name).write_text(content)
        return list(Log(tmp_path / name, **options))

    return samples


@pytest.mark.parametrize(
    "parts", ["box_loss cls_loss dfl_loss", "box_om cls_om dfl_oo", "giou_loss cls_loss l1_loss"]
)
def test_a_detectors_terms_are_summed_in_training_and_held_out(read, parts):
    names = [f"{split}/{part}" for split in ("train", "val") for part in parts.split()]
    header = ",".join(name.rjust(23) for name in ["epoch", *names, "metrics/mAP50(B)", "lr/pg0"])
    (sample,) = read(f"{header}\n   7,  1,  2,  4,  10,  20,  40,  0.5,  0.01\n")
    assert (sample.step, sample.loss, sample.learning_rate) == (7, 7, 0.01)
    assert sample.losses == dict(zip(names, (1, 2, 4), strict=False))
    assert (sample.custom["val/loss"], sample.custom["metrics/mAP50(B)"]) == (70, 0.5)


@pytest.mark.parametrize(
    "names", ["d_loss,g_loss", "lossD,lossG", "recon_loss,kl_loss", "resnet_loss,vgg_loss"]
)
def test_rival_or_weighted_losses_have_no_total(read, names):
    (sample,) = read(f"step,{names}\n1,2,3\n")
    assert (sample.loss, sample.losses) == (None, dict(zip(names.split(","), (2, 3), strict=True)))


def test_a_stated_total_is_the_loss(read):
    (sample,) = read("step,box_loss,cls_loss,total_loss,avg_loss\n1,2,3,9,8\n")
    assert (sample.loss, sample.losses, sample.custom) == (9, {"box_loss": 2, "cls_loss": 3}, {"avg_loss": 8})


@pytest.mark.parametrize(
    ("content", "steps"),
    [
        ("epoch,loss\n5,2\n6,2\n7,2\n", [5, 6, 7]),
        ("epoch,step,loss\n5,10,2\n6,20,2\n", [10, 20]),
        ("epoch,loss\n0.5,2\n1.0,2\n1.5,2\n", [1, 2, 3]),
        ("epoch,loss\n5,2\n5,2\n5,2\n6,2\n", [1, 2, 3, 4]),
        (",loss\n0,2\n1,2\n", [0, 1]),
        ("epoch,batch,loss\n1,0,2\n1,50,2\n2,0,2\n2,50,2\n", [0, 50, 51, 101]),
        ("current_steps,total_steps,loss\n10,90,2\n20,90,2\n", [10, 20]),
        ("episode,reward\n10,2\n20,2\n", [10, 20]),
        ("reward\n7\n8\n", [1, 2]),
        ("epoch,train_rmse\n3,2\n4,2\n", [3, 4]),
    ],
)
def test_the_step_is_whatever_counts_the_rows(read, content, steps):
    assert [sample.step for sample in read(content)] == steps


def test_a_figure_with_a_count_of_its_own_never_takes_the_step_back(read):
    entries = [
        {"step": 100, "loss": 2},
        {"step": 0, "val_loss": 3},
        {"step": 200, "loss": 1},
        {"step": 1, "val_loss": 4},
    ]
    samples = read(json.dumps([*entries, {"step": 250, "val_loss": 5}]))
    assert [(one.step, one.loss, one.custom["val_loss"]) for one in samples] == [
        (100, 2, 3),
        (200, 1, 4),
        (250, None, 5),
    ]


def test_the_metric_that_is_asked_for_is_read_among_thousands(read):
    names = [f"weights/{number}" for number in range(3000)]
    (sample,) = read(f"loss,{','.join(names)},val_loss\n{'1,' * 3001}2\n", metrics=["weights/2999"])
    assert {"val_loss", "weights/2999"} < sample.custom.keys()
    assert len(sample.custom) < 300


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("run-test_3-tag-Loss_train.csv", "Wall time,Step,Value\n1.7e9,1,2.5\n1.8e9,2,1.5\n"),
        ("train_loss", "1700000000000 2.5 1\n1700000000500 1.5 2\n"),
        ("losses.txt", "2.5\n1.5\n"),
    ],
    ids=["tensorboard's export", "mlflow", "numpy.savetxt"],
)
def test_a_files_name_may_say_what_its_figure_is(read, name, content):
    assert [(sample.step, sample.loss) for sample in read(content, name)] == [(1, 2.5), (2, 1.5)]


CHART = '"Step","a - 1 - loss","a - 1 - loss__MIN","a - 1 - eval/loss","test - loss","test - loss__MIN"\n'
CHART += '"1","2","0","9","3","0"\n' + "".join(f'"{step}","2","0","","",""\n' for step in range(2, 6))


@pytest.mark.parametrize(("columns", "runs"), [({}, {"a - 1", "test"}), ({"loss": "test - loss"}, {"test"})])
def test_a_chart_gives_each_run_its_own_samples(tmp_path, columns, runs):
    (tmp_path / "chart.csv").write_text(CHART)
    found = {}
    for run, sample in Log(tmp_path / "chart.csv", columns).by_run():
        found.setdefault(run.name, []).append((sample.loss, sample.custom))
    whole = {"a - 1": [(2, {"eval/loss": 9}), *[(2, None)] * 4], "test": [(3, None)]}
    assert found == {run: whole[run] for run in runs}


@pytest.mark.parametrize("first", [0, 1, 6])
@pytest.mark.parametrize("save", ["to_csv", "to_json"])
@pytest.mark.parametrize("metric", ["accuracy", "lr"])
def test_nan_that_pandas_saved_is_nan_again(read, first, save, metric):
    losses = [2.5] * first + [math.nan] * (10 - first)
    history = pd.DataFrame({"loss": losses, "val_loss": losses, metric: 0.1})
    assert str([sample.loss for sample in read(getattr(history, save)())]) == str(losses)


@pytest.mark.parametrize(
    "content",
    [
        "step,loss,acc\n1,2,1\n2,,1\n3,,1\n4,,1\n5,2,1\n6,,1\n7,,1\n8,,1\n",
        "step,loss,acc\n1,2,1\n2,2,1\n3,,1\n",
        "step,loss,val_loss\n1,2,1\n2,,1\n3,,1\n4,,1\n",
        "step,loss,test_acc\n1,2,\n2,,1\n3,,1\n4,,1\n",
        "step,loss,reward\n1,,1\n2,,1\n3,,1\n4,,1\n",
        "_step,loss,acc\n1,2,1\n2,,1\n3,,1\n4,,1\n",
    ],
    ids=["logged less often", "one row", "evaluation", "a test", "before learning starts", "wandb"],
)
def test_other_empty_losses_were_not_logged(read, content):
    assert {sample.loss for sample in read(content)} <= {2, None}


@pytest.mark.parametrize(
    ("content", "norm", "skipped"),
    [
        ("step,loss,grad_norm,loss_scale\n1,2,1,1024\n2,2,inf,512\n", None, True),
        ("step,loss,grad_norm,loss_scale\n100,2,1,1024\n200,2,inf,512\n", None, False),
        ("epoch,loss,grad_norm\n1,2,1\n2,2,inf\n", None, False),
        ("step,loss,grad_norm,loss_scale\n1,2,1,1\n2,2,inf,1\n", math.inf, False),
        ("step,loss,grad_norm,loss_scale\n1,2,1,1024\n2,nan,inf,512\n", math.inf, False),
    ],
    ids=["a step", "many steps", "an epoch's mean", "no scaler", "a loss of nan"],
)
def test_an_infinite_norm_is_excused_by_a_scaler(read, content, norm, skipped):
    last = read(content)[-1]
    assert (last.gradient_norm, last.skipped) == (norm, skipped)


@pytest.mark.parametrize(
    ("content", "count"),
    [
        ("epoch,loss\n0,9\n1,2\n2,1\n0,1\n1,1\n2,1\n", 1),
        ("epoch,loss\n0,9\n1,2\n2,1\n3,1\n2,1\n3,1\n", 0),
        ("epoch,step,loss\n0,1,9\n0,2,2\n1,1,9\n1,2,2\n", 0),
        ("step,d_loss,g_loss\n1,1,1\n2,1,1\n1,1,1\n", 1),
    ],
    ids=["appended", "resumed", "steps of an epoch", "without a total"],
)
def test_a_new_run_is_told_from_a_count_that_goes_back(read, content, count):
    assert sum(map(Restarts().begins, read(content))) == count


@pytest.mark.extended
def test_all_that_stable_baselines_writes_of_a_run_agrees(tmp_path):
    import gymnasium
    from stable_baselines3 import A2C
    from stable_baselines3.common.logger import configure
    from stable_baselines3.common.monitor import Monitor

    with Monitor(gymnasium.make("CartPole-v1"), str(tmp_path)) as game:
        model = A2C("MlpPolicy", game, seed=0, n_steps=50)
        model.set_logger(configure(str(tmp_path), ["csv", "json", "log", "tensorboard"]))
        model.learn(300, log_interval=1).logger.close()
    table = pd.read_csv(tmp_path / "progress.csv").dropna()
    assert len(table) >= 4
    for path in (*tmp_path.glob("progress.*"), tmp_path / "log.txt", *tmp_path.glob("events*")):
        samples = [sample for sample in Log(path) if sample.losses]
        assert [sample.step for sample in samples] == list(table["time/total_timesteps"])
        assert {sample.loss for sample in samples} == {None}
        for kept, name in (("losses", "train/value_loss"), ("custom", "rollout/ep_rew_mean")):
            assert [getattr(one, kept)[name] for one in samples] == pytest.approx(list(table[name]), rel=0.01)
    returns = [sample.custom["episode_reward"] for sample in Log(tmp_path / "monitor.csv")]
    assert returns == game.get_episode_rewards()

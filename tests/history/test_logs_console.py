"""What training jobs print."""

import contextlib
import time
from types import SimpleNamespace

import pytest

from gradlens_otel.history.logs import Log, LogError
from gradlens_otel.history.logs.folder import logs_under

NOISE = """Loading shards: 100%|██████| 2/2 [00:01<00:00]
  | Name | Type   | Params
0 | net  | Linear | 7.9 K
UserWarning: the loss scale is 65536, and the loss fell to 0.1 last time
learning_rate = 6e-4
"""


@pytest.fixture
def read(tmp_path):
    def samples(text):
        (tmp_path / "job.out").write_text(text)
        return list(Log(tmp_path / "job.out"))

    return samples


def held_out(samples):
    return [
        value
        for one in samples
        for name, value in (one.custom or {}).items()
        if "loss" in name.lower() and "scale" not in name
    ]


MEGATRON = (
    "[rank7]: [2026-04-27 00:00:02.5] iteration {n}/     900 | consumed samples:  640 |"
    " elapsed time per iteration (ms): 250.0 | learning rate: 1.000000E-04 | global batch size:    64 |{losses}"
    " loss scale: 512.0 | grad norm: {norm} | number of skipped iterations:   {skipped} |"
    " number of nan iterations:   {nan} |\n"
)
# Each prints step or epoch {n}, its training loss, and a held-out loss of 9.5.
PRINTERS = {
    "nanogpt": "step {n}: train loss 7.0000, val loss 9.5000\nsaving checkpoint\n"
    "iter {n}: loss {loss:.4f}, time 250.00ms, mfu -100.00%\n",
    "megatron": MEGATRON.format(n="{n:8}", losses=" lm loss: {loss:.6E} |", norm=1.5, skipped=0, nan=0)
    + " validation loss at iteration {n} on validation set | lm loss value: 9.500000E+00 | lm loss PPL: 1.3E+04 |\n",
    "keras 2": "Epoch {n}/9\n\r 1/98 [>.....] - ETA: 1:02 - loss: 7.0000\b\b\b"
    "\r98/98 [======] - ETA: 0s - loss: 7.0000\n"
    "Epoch 0000{n}: val_loss improved from inf to 9.50000, saving model\n"
    "\r98/98 [======] - 2s 20ms/step - loss: {loss:.4f} - val_loss: 9.5000\n"
    "10/10 [======] - 0s 2ms/step - loss: 7.0000\n",
    "keras 3": "Epoch {n}/9\n\x1b[1m98/98\x1b[0m \x1b[32m━━━━\x1b[0m\x1b[37m\x1b[0m \x1b[1m2s\x1b[0m 20ms/step"
    " - loss: {loss:.4e} - val_loss: 9.5000\n",
    "keras, a line an epoch": "Epoch {n}/9\n98/98 - 2s - 20ms/step - loss: {loss:.4f} - val_loss: 9.5000\n",
    "logging": "2026-01-02 10:11:12,345 - test_run.py:31 - INFO - Epoch [{n}/9] | Train Loss: {loss} Acc: 0.5"
    " | Val Loss: 9.5 Acc: 0.4\nBest val loss: 0.1\n",
    "a line for each phase": "Epoch {n}/9\n------\ntrain Loss: {loss} Acc: 0.5\nval Loss: 9.5 Acc: 0.4\n",
    "a test set": "Train Epoch: 1 [{n}/600 (1%)]\tLoss: {loss}\nTest set: Average loss: 9.5, Accuracy: 9/10 (90%)\n",
    "prose": "Training loss at step {n}: {loss}\nThe test loss is 9.5\n",
    "mmengine": "05/06 10:11:12 - INFO - Epoch(train) [1][ {n}/99]  loss: {loss}\n"
    "05/06 10:11:12 - INFO - Epoch(val) [1][9/9]"
    "  loss: 9.5\n",
    "ranks": "global_step={n} loss=tensor({loss}, device='cuda:0')\n" * 2 + "eval: loss=9.5\n",
    "a bar named steps": "steps:  10%|█ | {n}/99 [00:01<00:09, 4.3it/s, loss={loss}, val_loss=9.5]\n",
    "a bar": "\rEpoch 0: 1%|█ | {n}/99 [00:01<00:09, 4.3it/s, loss=7.0]"
    * 2
    + "\rEpoch 0: 1%|█ | {n}/99 [00:01<00:09,"
    " 4.3it/s, v_num=0, loss={loss}, val_loss=9.5]",
}


@pytest.mark.parametrize("printer", PRINTERS)
def test_steps_and_both_losses_are_read_from_among_other_text(read, printer):
    rows = [(2, 2.5), (4, 1.25), (6, 0.5)]
    text = "".join(PRINTERS[printer].format(n=n, loss=loss) for n, loss in rows)
    if printer == "nanogpt":  # it evaluates less often than it prints
        text, rows = text + "iter 7: loss 0.2500, time 250.00ms\n", [*rows, (7, 0.25)]
    for before in ("", NOISE * 40):
        samples = read(before + text + "\ndone\n")
        assert [(sample.step, sample.loss) for sample in samples] == rows
        assert [value for value in held_out(samples) if value not in (7, 1.3e4)] == [9.5] * 3
        assert {sample.step_seconds for sample in samples} == {
            0.25 if printer in ("nanogpt", "megatron") else None
        }


def test_megatron_prints_no_loss_for_a_skipped_step_nor_for_nan(read):
    lines = [("", "nan", 1, 0), (" lm loss: 0.000000E+00 |", "inf", 1, 0), (" lm loss: 2.5E+00 |", 1.5, 0, 0)]
    lines += [("", "nan", 0, 0), ("", "nan", 1, 1)]
    fields = ("losses", "norm", "skipped", "nan")
    samples = read(
        "".join(MEGATRON.format(n=n, **dict(zip(fields, one, strict=True))) for n, one in enumerate(lines))
    )
    assert [str(sample.loss) for sample in samples] == ["None", "None", "2.5", "nan", "nan"]
    assert [sample.skipped for sample in samples] == [True, True, False, False, False]
    assert (samples[2].gradient_norm, samples[2].learning_rate) == (1.5, 1e-4)
    assert samples[2].figures == {"loss_scale": 512}


def test_the_count_after_the_word_train_is_the_epoch(read):
    lines = [
        f"Train: {epoch} [{step:3}/200 ( 0%)]  Loss: 1.5 (1.5)\n" for epoch in (0, 1) for step in (0, 50)
    ]
    assert [one.step for one in read("".join(lines))] == [0, 50, 51, 101]


def test_two_bare_counts_are_the_epoch_and_the_step(read):
    samples = read(
        "".join(
            f"[{epoch}/25][{step}/99]\tLoss_D: 1.5\tLoss_G: 5.5\n" for epoch in (0, 1) for step in (0, 50)
        )
    )
    assert [(one.step, one.losses["Loss_G"]) for one in samples] == [
        (0, 5.5),
        (50, 5.5),
        (51, 5.5),
        (101, 5.5),
    ]


def test_ultralytics_prints_a_row_below_its_titles(read):
    text = "\n      Epoch    GPU_mem   box_loss   cls_loss  Instances       Size\n"
    text += "\r    {0}/9   2.1G   7.0   7.0   31   640:  50%|█ | 1/2"
    text += "\r    {0}/9   2.1G   1.5   {0}.25   31   640: 100%|██| 2/2\n"
    assert [(one.step, one.loss) for one in read(text.format(1) + text.format(2))] == [(1, 2.75), (2, 3.75)]


@pytest.mark.extended
@pytest.mark.parametrize(
    ("callback", "steps"), [("ProgressCallback", [10, 20, 30]), ("PrinterCallback", [1, 2, 3])]
)
def test_the_trainer_of_transformers_has_its_steps_in_its_bar_alone(tmp_path, monkeypatch, callback, steps):
    import functools

    from tqdm import tqdm
    from transformers import TrainerState, trainer_callback

    monkeypatch.setattr(trainer_callback, "tqdm", functools.partial(tqdm, mininterval=0, miniters=1))
    printer, state = getattr(trainer_callback, callback)(), TrainerState(max_steps=30)
    shared = (SimpleNamespace(), state, None)
    with (
        (tmp_path / "job.out").open("w") as file,
        contextlib.redirect_stdout(file),
        contextlib.redirect_stderr(file),
    ):
        printer.on_train_begin(*shared)
        for state.global_step in (10, 20, 30):
            epoch = {"epoch": state.global_step / 40}
            printer.on_step_end(*shared)
            printer.on_log(*shared, logs={"loss": 30 / state.global_step, "grad_norm": float("nan")} | epoch)
            printer.on_prediction_step(*shared, eval_dataloader=[0, 0])
            printer.on_log(*shared, logs={"eval_loss": 9.5} | epoch)
            printer.on_evaluate(*shared)
        printer.on_train_end(*shared)
    samples = list(Log(tmp_path / "job.out"))
    assert [(one.step, one.loss, str(one.gradient_norm)) for one in samples] == list(
        zip(steps, (3, 1.5, 1), ["nan"] * 3, strict=True)
    )
    assert held_out(samples) == [9.5] * 3


def test_a_last_line_that_ends_inside_its_loss_is_left_out(read):
    assert [one.loss for one in read("iter 1: loss 12.5, time 3.0ms\niter 2: loss: 1")] == [12.5]


def test_text_without_figures_is_refused(read):
    with pytest.raises(LogError):
        read(NOISE)


@pytest.mark.parametrize("filler", ["a ", "a", "1", " ", "a.", "[1", "a-", "a: ", "(", "1,111"])
def test_no_line_takes_long(read, filler):
    start = time.process_time()
    assert len(read("step 1: loss 2.5\n" + f"loss {filler * 8000}x\n" * 3)) == 1
    assert time.process_time() - start < 2


def test_a_metric_of_mlflow_is_found_in_a_folder_whatever_slashes_its_name_has(tmp_path):
    wanted = [tmp_path / "0/run/metrics/loss", tmp_path / "0/run/metrics/train/loss"]
    for path in [*wanted, tmp_path / "0/run/params/loss"]:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    assert list(logs_under(tmp_path, pytest.fail)) == wanted

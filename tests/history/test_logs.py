"""Tables, as people save them."""

import gzip
import math
import tracemalloc

import pytest

from gradlens_otel.history.logs import LINE_LIMIT, Log, LogError

ROWS = [(1000 * n, 2.125 + n, 1200.5 / n) for n in range(1, 6)]
CLEAN = "step,loss,grad_norm\n" + "".join(f"{step},{loss},{norm}\n" for step, loss, norm in ROWS)
BODY = CLEAN.partition("\n")[2]
GROUPED = "step;loss;grad_norm\n" + "".join(f"{step:,};{loss};{norm:,}\n" for step, loss, norm in ROWS)


@pytest.fixture
def log(tmp_path):
    def make(content, decimal=None, **columns):
        path = tmp_path / "run.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return Log(path, columns, decimal)

    return make


def figures(log):
    return [(sample.step, sample.loss, sample.gradient_norm) for sample in log]


SAME = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "semicolons": CLEAN.replace(",", ";"),
    "aligned with spaces": CLEAN.replace(",", "   "),
    "numpy.savetxt": "# " + CLEAN.replace(",", " "),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "decimal commas and tabs": CLEAN.replace(",", "\t").replace(".", ","),
    "quoted decimal commas": "".join(
        ",".join(f'"{cell.replace(".", ",")}"' for cell in line.split(",")) + "\n" for line in CLEAN.split()
    ),
    "thousands commas": GROUPED,
    "thousands points": GROUPED.translate({44: 46, 46: 44}),
    "thousands spaces": GROUPED.replace(",", "\u202f").replace(".", ","),
    "windows": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "old mac": CLEAN.replace("\n", "\r"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 without a mark": CLEAN.encode("utf-16-be"),
    "utf-16 without a mark, low byte first": CLEAN.encode("utf-16-le"),
    "shift-jis title": ("学習ログの記録\n" + CLEAN).encode("shift_jis"),
    "utf-32": CLEAN.encode("utf-32"),
    "latin-1 title": ("Résumé\n" + CLEAN).encode("latin-1"),
    "gzip": gzip.compress(CLEAN.encode(), mtime=0),
    "title": "Training loss\n\n" + CLEAN,
    "title that is a column's name": "loss,,\n" + CLEAN,
    "export details": 'sep=,\nRun,"llama, 7b"\nLearning rate,0.001\n' + CLEAN,
    "units": "step,loss,grad_norm\n(count),(nats),(L2)\n" + BODY,
    "a column called 0": "step,loss,grad_norm,0\n" + BODY.replace("\n", ",7\n"),
    "empty rows": CLEAN.replace("\n", "\n\n,,\n  \n"),
    "comments": CLEAN.replace("\n3000", "\n# resumed, from, here\n3000"),
    "header again": CLEAN.replace("\n3000", "\nstep,loss,grad_norm\n3000"),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "no last line end": CLEAN.rstrip(),
    "cut in a cell": CLEAN + "6000,8.1",
    "cut, then saved": CLEAN + "60\n\n",
    "cut in an exponent": CLEAN + "6000,8.1,1e-",
    "cut in quotes": CLEAN + '6000,"8.',
    "power cut": CLEAN + "\0" * 600,
    "tensors": CLEAN.replace("3.125", "\"tensor(3.125, device='cuda:0')\""),
}


@pytest.mark.parametrize("form", SAME)
def test_every_form_gives_the_same_samples(log, form):
    assert figures(log(SAME[form])) == ROWS


@pytest.mark.parametrize(
    ("form", "cut"), [("no last line end", None), ("cut in a cell", 7), ("cut in an exponent", 7)]
)
def test_a_line_that_was_left_out_is_reported(log, form, cut):
    list(read := log(SAME[form]))
    assert read.cut == cut


def test_empty_cells_are_not_logged_but_nan_and_inf_are_values(log):
    first, second = log("step,loss,grad_norm,lr\n1,,inf,n/a\n2,NaN,,0\n")
    assert (first.loss, first.gradient_norm, first.learning_rate) == (None, math.inf, None)
    assert math.isnan(second.loss)
    assert second.learning_rate == 0


@pytest.mark.parametrize(
    ("header", "chosen"),
    [
        ("val_loss,eval/loss,testLoss,loss_scale,Train Loss", "Train Loss"),
        ("aux_loss,loss,validation_loss", "loss"),
        ("loss,train_loss", "train_loss"),
        ("train_loss_epoch,train_loss_step", "train_loss_step"),
        ("lm loss validation,lm loss vs samples,lm loss", "lm loss"),
        ("box_loss,cls_loss,total_loss", "total_loss"),
        ("val_mse_loss,mse_loss", "mse_loss"),
        ("test-7 - train/loss__MIN,test-7 - eval/loss,test-7 - train/loss", "test-7 - train/loss"),
    ],
)
def test_the_training_loss_is_found(log, header, chosen):
    names = header.split(",")
    (sample,) = log(f"Step,{header}\n9,{','.join(map(str, range(len(names))))}\n")
    assert (sample.step, sample.loss) == (9, names.index(chosen))


def test_lightnings_rows_of_one_step_are_one_sample(log):
    samples = log(
        "epoch,grad_2.0_norm_total,lr-Adam,lr-Adam-momentum,step,train_loss,val_loss\n"
        ",,0.01,0.9,49,,\n0,3.5,,,49,2.5,\n0,,,,49,,9.0\n,,0.02,0.9,99,,\n1,4.5,,,99,2.25,\n"
    )
    assert [(s.step, s.loss, s.gradient_norm, s.learning_rate) for s in samples] == [
        (49, 2.5, 3.5, 0.01),
        (99, 2.25, 4.5, 0.02),
    ]


def test_the_trainers_step_beats_the_step_of_weights_and_biases(log):
    assert figures(log("_step,_runtime,train/global_step,train/loss\n0,3.2,50,2.5\n")) == [(50, 2.5, None)]


def test_rows_marked_as_validation_give_no_training_loss(log):
    content = "step,split,loss\n1,train,2.5\n1,val,9\n2,train,2.25\n"
    assert figures(log(content)) == [(1, 2.5, None), (2, 2.25, None)]


def test_flags_override_the_names_and_rows_are_counted_without_a_step(log):
    assert figures(log("loss,Value\n9,2.5\n9,1.5\n", loss="value")) == [(1, 2.5, None), (2, 1.5, None)]


def test_milliseconds_become_seconds(log):
    assert [sample.step_seconds for sample in log("loss,step_time_ms\n2.5,250\n")] == [0.25]


def test_the_decimal_mark_can_be_given(log):
    content = "step\tloss\n1\t2,125\n"
    assert [figures(log(content, mark))[0][1] for mark in ",."] == [2.125, 2125]


@pytest.mark.parametrize(
    ("content", "line", "words"),
    [
        ("", None, "empty"),
        ("step,loss\n", None, "no row has"),
        ("1,2.5\n2,2.4\n", None, "no header"),
        ("step,accuracy\n1,0.5\n", None, 'no loss.* "accuracy"'),
        ("step,train_loss,loss/train\n1,2,3\n", None, "Choose with --loss"),
        ("step,box_loss,cls_loss\n1,2,3\n2,?,3\n3,2,3\n", 3, "not a number"),
        ("step,loss,loss\n1,2,3\n", 1, "more than one column"),
        ("Title\nstep,loss\n1,2\n\n2,n/a?\n3,2\n", 5, r'"loss" is "n/a\?", which is not a number'),
        ("step,loss\n1,#DIV/0!\n2,2\n", 2, "not a number"),
        ("step\tloss\n1\t2,125\n", 2, "--decimal"),
        ("step,loss\n1,2,5\n2,2,4\n", 2, "commas in them"),
        ("step,loss,lr\n1,2,1\n2,2\n3,2,1\n", 3, "Only the last line"),
        ('step,loss,lr\n1,2,1\n2,"2,1\n3,2,1\n', 3, "quote"),
        ("step,loss\n0.5,2\n1,2\n", 2, "whole number"),
        ("step,loss\n4,1\n3,2\n2,3\n1,4\n", 3, "backwards"),
        (b"PK\x03\x04" + bytes(50), None, "Save the log as CSV"),
        (bytes(range(256)), None, "neither text"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-12], None, "cannot read"),
        pytest.param(CLEAN + "1" * (LINE_LIMIT + 1) + "\n", 7, "1,048,576", id="long line"),
    ],
)
def test_a_doubtful_file_is_refused_with_the_cause_and_the_line(log, content, line, words):
    with pytest.raises(LogError, match=words) as raised:
        list(log(content))
    assert raised.value.line == line


@pytest.mark.parametrize(
    ("head", "row"),
    [
        ("step,loss,note\n", "1,2.5,{}\n"),
        ("", '{{"loss": 2.5, "note": "{}"}}\n'),
        ("[", '{{"loss": 2.5, "note": "{}"}},'),
    ],
    ids=["table", "json lines", "json list"],
)
def test_a_large_file_is_streamed(log, head, row):
    large = log(head + row.format("x" * 1000) * 20_000)
    tracemalloc.start()
    try:
        assert sum(1 for _ in large) == 20_000
        assert tracemalloc.get_traced_memory()[1] < 2_000_000
    finally:
        tracemalloc.stop()

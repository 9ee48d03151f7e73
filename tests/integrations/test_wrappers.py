"""Every function that is wrapped takes all the calls that its original takes."""

import contextlib
import inspect

import pytest

from gradlens_otel.integrations import launched
from gradlens_otel.integrations.auto_instrumenter import AutoInstrumenter
from gradlens_otel.torch_access.hooks.patches import Patches
from tests.integrations.test_frameworks import SETTINGS, fit, hugging_face_trainer, lightning_module
from tests.support.training import loss_of, mlp

pytestmark = [pytest.mark.extended, pytest.mark.filterwarnings("ignore")]


def use_every_integration(folder, monkeypatch):
    import torch.distributed.pipelining
    from accelerate import Accelerator
    from torch.utils import tensorboard  # noqa: F401

    from gradlens_otel.integrations import accelerate, lightning, transformers

    fit(lightning_module(), lightning.GradlensCallback(**SETTINGS), folder, epochs=1)
    transformers._hear_of_errors.cache_clear()
    monkeypatch.setattr(
        "transformers.Trainer.train", inspect.unwrap(__import__("transformers").Trainer.train)
    )
    hugging_face_trainer([transformers.GradlensCallback(**SETTINGS)], folder, save_strategy="no").train()
    accelerator = Accelerator(cpu=True)
    accelerator.prepare(mlp())
    accelerate.attach(accelerator, **SETTINGS)
    accelerator.end_training()
    made = []
    monkeypatch.setattr(
        launched,
        "AutoInstrumenter",
        lambda _, start: made.append(AutoInstrumenter(SETTINGS, start)) or made[0],
    )
    launched.begin()
    with contextlib.closing(made[0]):
        optimizer = torch.optim.SGD((model := mlp()).parameters())
        made[0].start(model, [optimizer])
        loss_of(model).backward()
        optimizer.step()


def calls_of(signature):
    """With the first few arguments by position and the others by keyword, with and without the optional ones."""
    named = [
        one for one in signature.parameters.values() if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)
    ]
    for given in (named, [one for one in named if one.default is one.empty]):
        for split in range(len(given) + 1):
            call = [one.name for one in given[:split]], {one.name: one.name for one in given[split:]}
            with contextlib.suppress(TypeError):
                signature.bind(*call[0], **call[1])
                yield call


def like(function, calls):
    def stand_in(*args, **kwargs):
        calls.append(stand_in.__signature__.bind(*args, **kwargs))

    stand_in.__signature__ = inspect.signature(function)
    return stand_in


def test_each_wrapper_gets_each_call_that_its_original_takes(tmp_path, monkeypatch):
    pairs = {}

    def noting(patch):
        def call(self, owner, name, wrapper):
            if hasattr(owner, name):
                pairs[f"{getattr(owner, '__name__', type(owner).__name__)}.{name}"] = (
                    getattr(owner, name),
                    wrapper,
                )
            patch(self, owner, name, wrapper)

        return call

    with monkeypatch.context() as patched:
        patched.setattr(Patches, "function", noting(Patches.function))
        patched.setattr(Patches, "method", noting(Patches.method))
        use_every_integration(tmp_path, patched)
    assert {"GradScaler.step", "torch.save", "Trainer.train", "SummaryWriter.add_scalar"} <= set(pairs)
    for name, (original, wrapper) in pairs.items():
        for args, kwargs in calls_of(inspect.signature(original)):
            owner = type("Owner", (), {"call": staticmethod(like(original, []))})
            Patches().function(owner, "call", like(wrapper, seen := []))
            owner.call(*args, **kwargs)
            assert len(seen) == 1, (name, args, kwargs)


def test_a_call_that_a_wrapper_cannot_take_goes_to_the_original():
    class Library:
        @staticmethod
        def step(optimizer, original=None, *, newer=0):
            return optimizer, original, newer

    Patches().function(Library, "step", lambda original, first, /: ("seen", original(first)))
    assert Library.step(optimizer=1) == ("seen", (1, None, 0))
    assert Library.step(1, original=2, newer=3) == (1, 2, 3)
    with pytest.raises(TypeError, match=r"Library\.step\(\) missing"):
        Library.step()

"""The functions by which libraries save and load checkpoints. A new one is a line here."""

import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

Arguments = Mapping[str, Any]  # of a call, by name


class Save(NamedTuple):
    path: object  # None if the call gives it
    content: object  # tensors, state dicts or modules; None if they cannot be looked into
    resumable: bool | None = None  # it holds an optimizer's state; None if `content` tells
    whole: bool = True  # it is all of a checkpoint, and not perhaps one file of several


def _torch(call: Arguments) -> Save:
    return Save(call["f"], call["obj"], whole=False)


def _safetensors(call: Arguments) -> Save:
    return Save(call["filename"], call["tensors"], whole=False)


def _pretrained(call: Arguments) -> Save:
    return Save(call["save_directory"], call["self"], whole=False)


def _distributed(call: Arguments) -> Save:
    path = call["checkpoint_id"] or getattr(call["storage_writer"], "path", "")
    parts = call["state_dict"].items()
    return Save(path, None, any("optim" in str(name) or hasattr(one, "state_dict") for name, one in parts))


def _trainer(call: Arguments) -> Save:
    trainer = call["self"]
    folder = os.path.join(trainer._get_output_dir(call["trial"]), f"checkpoint-{trainer.state.global_step}")
    return Save(folder, trainer.model, not trainer.args.save_only_model)


def _lightning(call: Arguments) -> Save:
    return Save(call["filepath"], call["self"].model, not call["weights_only"])


def _fabric(call: Arguments) -> Save:
    return Save(call["path"], call["state"])


def _accelerate(call: Arguments) -> Save:
    return Save(None, call["self"]._models, True)


def _deepspeed(call: Arguments) -> Save:
    engine, tag = call["self"], call["tag"]
    name = f"global_step{engine.global_steps}" if tag is None else str(tag)
    return Save(os.path.join(call["save_dir"], name), engine, True)


# By module and name. What one of these saves through another is part of its own checkpoint.
SAVERS: dict[str, Callable[[Arguments], Save]] = {
    "torch:save": _torch,
    "safetensors.torch:save_file": _safetensors,
    "torch.distributed.checkpoint:save": _distributed,
    "torch.distributed.checkpoint:async_save": _distributed,
    "torch.distributed.checkpoint.state_dict_saver:save": _distributed,
    "torch.distributed.checkpoint.state_dict_saver:async_save": _distributed,
    "transformers.modeling_utils:PreTrainedModel.save_pretrained": _pretrained,
    "peft.peft_model:PeftModel.save_pretrained": _pretrained,
    "diffusers.models.modeling_utils:ModelMixin.save_pretrained": _pretrained,
    "transformers.trainer:Trainer._save_checkpoint": _trainer,
    "lightning.pytorch.trainer.trainer:Trainer.save_checkpoint": _lightning,
    "pytorch_lightning.trainer.trainer:Trainer.save_checkpoint": _lightning,
    "lightning.fabric.fabric:Fabric.save": _fabric,
    "accelerate.accelerator:Accelerator.save_state": _accelerate,
    "deepspeed.runtime.engine:DeepSpeedEngine.save_checkpoint": _deepspeed,
}

# Each gives the path that is read. Frameworks read the rest of a checkpoint through one of these.
LOADERS: dict[str, Callable[[Arguments], object]] = {
    "torch:load": lambda call: call["f"],
    "safetensors.torch:load_file": lambda call: call["filename"],
    "torch.distributed.checkpoint.filesystem:FileSystemReader.read_metadata": lambda call: call["self"].path,
    "transformers.modeling_utils:PreTrainedModel.from_pretrained": (
        lambda call: call["pretrained_model_name_or_path"]
    ),
}

RENAMERS = ("os:rename", "os:replace", "shutil:move")


def path_in(given: object) -> str | None:
    """Of a path or an open file."""
    path = given if isinstance(given, str | bytes | os.PathLike) else getattr(given, "name", None)
    return os.fsdecode(path) if isinstance(path, str | bytes | os.PathLike) else None

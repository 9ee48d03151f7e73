"""What torch keeps for the whole process, and other threads to meet it from."""

import gc
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import torch
from torch._dynamo import callback_handler
from torch.utils.data.dataloader import _BaseDataLoaderIter

from gradlens_otel.torch_access.hooks.entries import compiled_call


def torchs_state():
    names = vars(torch.nn.modules.module) | vars(sys.modules["torch.optim.optimizer"])
    tables = {
        name: one for name, one in names.items() if name.startswith("_global_") and isinstance(one, dict)
    }
    return {
        "tables": {name: (id(one), dict(one), dict(vars(one))) for name, one in tables.items()},
        "warning": names.get("_has_any_global_hook"),
        "filters": list(warnings.filters),
        "callbacks": [*callback_handler.start_callbacks, *callback_handler.end_callbacks],
        "patched": [torch.autograd.backward, torch.amp.GradScaler.scale, _BaseDataLoaderIter.__next__],
        "timed": [torch.autograd._engine_run_backward, torch.utils.data.DataLoader.__iter__, *gc.callbacks],
        "compiler": [type(callback_handler).run_start_callbacks, getattr(*compiled_call(), None)],
    }


def on_another_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result(60)

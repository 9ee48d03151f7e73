"""gradlens-otel profile"""

import contextlib
import importlib
import json
import os
import pkgutil
import re
import sys
from pathlib import Path
from typing import Any

import click

from gradlens_otel.cli.stored import output_option

_INPUT = re.compile(r"(?:([A-Za-z_]\w*)=)?([1-9][0-9]*(?:[x,][1-9][0-9]*)*)(?::(\w+))?")


def _pairs(_context: click.Context, _option: click.Parameter, texts: tuple[str, ...]) -> dict[str, str]:
    for text in texts:
        if not text.partition("=")[0] or "=" not in text:
            raise click.BadParameter(f"{text!r} has no = between two parts.")
    return dict(text.split("=", 1) for text in texts)


@click.command()
@click.argument("target")
@click.option(
    "--input",
    "-i",
    "inputs",
    multiple=True,
    required=True,
    metavar="[NAME=]SHAPE[:DTYPE]",
    help="One for each argument, such as 8x3x224x224 or input_ids=8x1024:int64.",
)
@click.option(
    "--set", "options", multiple=True, metavar="NAME=VALUE", callback=_pairs, help="For the factory."
)
@click.option("--device", help="Where to build the model. On meta it takes no memory.")
@click.option("--eval", "evaluate", is_flag=True, help="Put the model in eval mode.")
@click.option("--latency", is_flag=True, help="Also time the model and its layers.")
@click.option("--gpu", is_flag=True, help="Give the tips for a GPU, even on the CPU.")
@click.option("--table", "flat", is_flag=True, help="A row for every layer, in place of the folded tree.")
@click.option("--columns", metavar="A,B", help="Columns, or the groups sizes, compute, memory, time and all.")
@click.option("--exclude", metavar="A,B", help="Columns to leave out.")
@click.option("--rename", multiple=True, metavar="OLD=NEW", callback=_pairs, help="Another heading.")
@click.option("--sort", metavar="[-]COLUMN", help="With a minus, the largest come first.")
@click.option("--layer", help="Show only this submodule.")
@click.option("--depth", type=click.IntRange(0), help="Show only so many levels.")
@click.option("--units/--raw", default=None, help="1.2 M or 1200000.")
@click.option("--json", "as_json", is_flag=True, help="Print everything as JSON.")
@output_option(help="A CSV, JSON or XLSX file.")
def profile(
    target: str,
    inputs: tuple[str, ...],
    options: dict[str, str],
    device: str | None,
    evaluate: bool,
    latency: bool,
    gpu: bool,
    flat: bool,
    as_json: bool,
    output: Path | None,
    **view: Any,
) -> None:
    """Count a model's parameters, FLOPs and memory.

    TARGET is package.module:name or file.py:name, where name is a model, or a class or function that makes one.
    """
    from gradlens_otel import profiler
    from gradlens_otel.config import SettingError

    view = {name: value for name, value in view.items() if value not in (None, {})}
    try:
        with contextlib.redirect_stdout(sys.stderr):  # what the model prints must not get into the JSON
            model = _build(target, options, device)
            args, kwargs = _example(inputs, model)
            model = model.eval() if evaluate else model
            result = profiler.profile(model, args, kwargs, latency=latency, gpu=gpu or None)
        flat = flat or bool(view.keys() & {"sort", "exclude", "rename"})
        shown = result.table(**view) if flat else result.tree(**view)
        if output is not None:
            view.setdefault("columns", "all" if view.keys() - {"units"} else None)
            (result.table(**view) if view["columns"] else result).save(output)
        summary = result.summary(units=view.get("units"))
    except (profiler.ProfileError, SettingError) as error:
        raise click.UsageError(str(error)) from None
    except OSError as error:
        raise click.UsageError(f"cannot write {output}: {error.strerror}.") from None
    text = json.dumps(result.to_dict(), indent=2) if as_json else f"{shown}\n\n{summary}"
    encoding = sys.stdout.encoding or "utf-8"
    click.echo(text.encode(encoding, "replace").decode(encoding))


def _build(target: str, options: dict[str, str], device: str | None) -> Any:
    import torch

    where, _, name = target.rpartition(":")
    if not where or not name:
        raise click.UsageError(f"{target!r} must be package.module:name or file.py:name.")
    try:
        place = torch.empty(0, device=device).device if device else None
    except Exception as error:
        raise click.UsageError(f"cannot use the device {device!r}: {str(error).splitlines()[0]}") from None
    sys.path.insert(0, os.getcwd())
    if where.endswith(".py"):
        if not Path(where).is_file():
            raise click.UsageError(f"cannot load {target}: there is no file {where}.")
        sys.path.insert(0, str(Path(where).resolve().parent))
        where = Path(where).stem
    importlib.invalidate_caches()
    try:
        made = pkgutil.resolve_name(f"{where}:{name}")
        if callable(made) and not isinstance(made, torch.nn.Module):
            with place or contextlib.nullcontext():
                made = made(**{key: _value(text) for key, text in options.items()})
    except (Exception, SystemExit) as error:
        raise click.UsageError(f"cannot load {target}: {type(error).__name__}: {error}") from None
    if not isinstance(made, torch.nn.Module):
        raise click.UsageError(f"{target} gives a {type(made).__name__}, not a torch.nn.Module.")
    return made.to(place) if place else made


def _value(text: str) -> object:
    from gradlens_otel.bounds import parse_yaml

    with contextlib.suppress(ValueError):
        return json.loads(text)  # YAML takes 1e-5 for text
    return None if text == "None" else parse_yaml(text)


def _example(inputs: tuple[str, ...], model: Any) -> tuple[list[Any], dict[str, Any]]:
    import torch

    weight = next((one for one in model.parameters() if one.is_floating_point()), torch.empty(0))
    first = next((one for one in model.modules() if next(one.parameters(False), None) is not None), None)
    args, kwargs = [], {}
    for text in inputs:
        if not (match := _INPUT.fullmatch(text.replace(" ", ""))):
            raise click.UsageError(f"--input {text!r} is not a shape such as 8x3x224x224 or ids=8x128:int64.")
        shape = [int(size) for size in re.split("[x,]", match[2])]
        indices = isinstance(first, torch.nn.Embedding | torch.nn.EmbeddingBag) and len(shape) <= 2
        dtype = getattr(torch, match[3], None) if match[3] else torch.int64 if indices else weight.dtype
        if not isinstance(dtype, torch.dtype):
            raise click.UsageError(f"--input {text!r}: {match[3]} is not a dtype such as float32 or int64.")
        make = (
            torch.randn if dtype.is_floating_point else torch.ones
        )  # ones are valid as indices and as a mask
        device = "cpu" if weight.is_meta and not dtype.is_floating_point else weight.device
        try:
            tensor = make(shape, dtype=dtype, device=device)
        except (RuntimeError, TypeError) as error:
            raise click.UsageError(f"--input {text!r} cannot be made: {str(error).splitlines()[0]}") from None
        if match[1]:
            kwargs[match[1]] = tensor
        else:
            args.append(tensor)
    return args, kwargs

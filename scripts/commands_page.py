"""docs/commands.md, from the commands' own help."""

import inspect

import click

from gradlens_otel.cli import main
from gradlens_otel.rules.__main__ import main as rules

_START = """<!-- Generated from gradlens_otel/cli/ by `make docs`. -->
# Commands

This page lists every command with its options. `--help` prints the same, as in `gradlens-otel run --help`.
`RUN_DIR` is a stored run's folder, such as `gradlens-runs/llama-ft`.
"""


def _row(option: click.Option, context: click.Context) -> str:
    names, _ = option.get_help_record(context)
    default = option.to_info_dict()["default"]  # the same in every version of click, unlike its help
    shown = "" if option.is_flag or default in (None, "") else default
    shown = ", ".join(
        f"`{one}`" for one in (shown if isinstance(shown, tuple | list) else [shown]) if one != ""
    )
    meaning = " ".join(filter(None, [option.help, option.envvar and f"Or set `{option.envvar}`."]))
    # Markdown parsers disagree about a bar inside a cell's code.
    return f"| `{names.replace('|', ' / ')}` | {'required' if option.required else shown} | {meaning} |\n"


def _section(title: str, call: str, command: click.Command) -> str:
    context = click.Context(command)
    usage = " ".join([call, *command.collect_usage_pieces(context)])
    rows = "".join(_row(one, context) for one in command.params if isinstance(one, click.Option))
    table = rows and f"\n| Option | Default | Meaning |\n|---|---|---|\n{rows}"
    return f"\n## {title}\n\n```text\n{usage}\n```\n\n{inspect.cleandoc(command.help)}\n{table}"


def commands_page() -> str:
    sections = [
        _section(name, f"gradlens-otel {name}", main.commands[name]) for name in sorted(main.commands)
    ]
    return "".join([_START, *sections, _section("Alert rules", "python -m gradlens_otel.rules", rules)])

"""The command line. Each command is a file here, and imports what is heavy only when it runs."""

import click

from gradlens_otel._version import __version__
from gradlens_otel.cli.assets import assets
from gradlens_otel.cli.checkpoint import checkpoint
from gradlens_otel.cli.compare import compare
from gradlens_otel.cli.demo import demo
from gradlens_otel.cli.doctor import doctor
from gradlens_otel.cli.explain import explain
from gradlens_otel.cli.export import export
from gradlens_otel.cli.oncall import oncall
from gradlens_otel.cli.profile import profile
from gradlens_otel.cli.replay import replay
from gradlens_otel.cli.report import report
from gradlens_otel.cli.run import run
from gradlens_otel.cli.runs import runs
from gradlens_otel.cli.serve import serve
from gradlens_otel.cli.timing import timing


@click.group(
    commands=[
        assets,
        checkpoint,
        compare,
        demo,
        doctor,
        explain,
        export,
        oncall,
        profile,
        replay,
        report,
        run,
        runs,
        serve,
        timing,
    ],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(__version__, prog_name="gradlens-otel")
def main() -> None:
    """Monitor PyTorch training, and look into runs."""

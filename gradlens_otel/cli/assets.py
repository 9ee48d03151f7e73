"""gradlens-otel assets"""

from pathlib import Path

import click

# deploy/docker is left out, as it builds from a checkout.
_PARTS = {
    "grafana/dashboards": "dashboards",
    "grafana/provisioning": "Grafana's provisioning",
    "deploy/prometheus": "alert rules, and a configuration that loads them",
    "deploy/alertmanager": "routes and receivers",
    "deploy/helm": "the chart",
    "deploy/kubeflow": "a TrainJob and a PyTorchJob",
    "deploy/slurm": "an sbatch script, and a configuration that finds its ranks",
    "deploy/otel-collector": "a configuration for OTLP",
    "docs/runbook.md": "what to do about each alert",
}


def bundled() -> dict[Path, bytes]:
    package = Path(__file__).resolve().parents[1]
    # An editable install has the package in the checkout, beside the originals.
    root = package / "_bundled" if (package / "_bundled").is_dir() else package.parent
    paths = (path for part in _PARTS for path in (root / part, *sorted((root / part).rglob("*"))))
    return {path.relative_to(root): path.read_bytes() for path in paths if not path.is_dir()}


@click.command()
@click.argument("directory", type=click.Path(file_okay=False, path_type=Path))
@click.option("--force", is_flag=True, help="Replace files that differ from this version's.")
def assets(directory: Path, force: bool) -> None:
    """Write out the dashboards, alert rules, Helm chart and example configurations."""
    files = {directory / name: content for name, content in bundled().items()}
    try:
        changed = [path for path, content in files.items() if path.exists() and path.read_bytes() != content]
        if changed and not force:
            others = f" and {len(changed) - 1} more" if len(changed) > 1 else ""
            raise click.UsageError(f"{changed[0]}{others} would lose changes. Pass --force to replace them.")
        for path, content in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
    except OSError as error:
        raise click.UsageError(f"cannot write {error.filename or directory}: {error.strerror}.") from None
    for part, what in _PARTS.items():
        click.echo(f"{click.format_filename(directory / part)}: {what}")

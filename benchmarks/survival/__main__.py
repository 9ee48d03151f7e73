"""`python -m benchmarks.survival`: exits with 1 if `gradlens-otel run` misses a target. It needs Linux."""

import secrets
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import click

from benchmarks.survival import report
from benchmarks.survival.cases import FAULTS, SCRIPTS, Case, draw
from benchmarks.survival.running import LAUNCHERS, run


@click.command()
@click.option("--seed", type=int, default=lambda: secrets.randbelow(10**6), help="By default a new one.")
@click.option("--runs", default=20, type=click.IntRange(1), show_default=True, help="For each launcher.")
@click.option("--launcher", type=click.Choice(LAUNCHERS), help="By default both.")
@click.option("--script", type=click.Choice(list(SCRIPTS)), help="Of those runs, only this script's.")
@click.option("--fault", type=click.Choice(FAULTS), help="Of those runs, only those with this fault.")
@click.option("--jobs", default=1, type=click.IntRange(1), show_default=True, help="Runs at a time.")
@click.option("--keep", is_flag=True, help="Keep each run's output, checkpoints and store.")
def main(seed, runs, launcher, script, fault, jobs, keep):
    """Plant a fault in each run of an unchanged script, and see which launcher brings it to its end.

    A run has finished if it exits with 0 and its weights are finite. Its goodput is the seconds that the
    script takes with no fault and no monitor, over the seconds that the run took, and 0 if it did not finish.
    These runs are so short that their imports take most of that time.
    """
    cases = [one for one in draw(seed, runs) if script in (None, one.script) and fault in (None, one.fault)]
    if not cases:
        raise click.UsageError("None of the runs has that script and fault. Raise --runs.")
    click.echo(f"Seed {seed}")
    with tempfile.TemporaryDirectory(prefix="survival-") as temporary:
        root = Path(tempfile.mkdtemp(prefix="survival-") if keep else temporary)
        if keep:
            click.echo(f"The runs stay in {root}")
        clean = uninterrupted(cases, root, jobs)
        outcomes = {}
        for name in [launcher] if launcher else LAUNCHERS:
            click.echo(f"\n{name}")
            outcomes[name] = []
            for outcome in run_all(cases, name, root, jobs):
                outcomes[name].append(outcome)
                click.echo(f"  {report.line(outcome, clean)}")
    for name, its_own in outcomes.items():
        click.echo(f"\n{name}")
        for label, figure in report.summary(its_own, clean).items():
            click.echo(f"  {label:32}{figure}")
    if "gradlens" in outcomes:
        missed = list(report.misses(outcomes["gradlens"], clean))
        click.echo("\n" + ("\n".join(missed) or "All targets were met."))
        sys.exit(bool(missed))


def uninterrupted(cases, root, jobs):
    scripts = dict.fromkeys(one.script for one in cases)
    clean = dict(zip(scripts, run_all([Case(name) for name in scripts], None, root, jobs), strict=True))
    for name, outcome in clean.items():
        if not outcome.finished:
            raise click.ClickException(f"The script {name} fails with no fault. --keep keeps its output.")
        click.echo(f"  {name:9} with no fault: {outcome.seconds:5.1f} s")
    return clean


def run_all(cases, launcher, root, jobs):
    def run_one(index, case):
        return run(case, launcher, root / f"{launcher or 'clean'}-{index}-{case.script}-{case.fault}")

    with ThreadPoolExecutor(jobs) as pool:
        yield from pool.map(run_one, range(len(cases)), cases)


if __name__ == "__main__":
    main()

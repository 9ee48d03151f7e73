"""gradlens-otel demo"""

import click

# The keys of demo.faults.FAULTS, which cannot be imported without torch.
FAULT_NAMES = (
    "high_lr",
    "attention_growth",
    "rate_spike",
    "nan_batch",
    "poisoned_weight",
    "fp16_overflow",
    "dying_relus",
    "deep_sigmoid",
    "left_out_layer",
    "no_zero_grad",
    "hung_loader",
    "memory_leak",
    "none",
)


@click.command()
@click.option("--fault", type=click.Choice(FAULT_NAMES), default="high_lr", show_default=True)
@click.option("--steps", type=click.IntRange(min=1), default=1200, show_default=True)
def demo(fault: str, steps: int) -> None:
    """Train a small transformer on real text under the monitor. The fault strikes halfway.

    Settings such as GRADLENS_PORT apply, as they do to any run.
    """
    from gradlens_otel.config import SettingError
    from gradlens_otel.demo.show import show

    try:
        show(fault, steps)
    except SettingError as error:
        raise click.UsageError(str(error)) from None

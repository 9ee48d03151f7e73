"""The alert on a lasting drop in MFU."""

import pytest

from tests.rules.expectations import count, firing, silent
from tests.rules.inputs import process, series

TEXT = "The model FLOP/s of run a, and so its MFU, is at 50% of its usual level."


def speed(values, instance="one"):
    return series("gradlens_model_flops_per_second", values, run="a", rank="0", instance=instance)


def dropped(minute):
    return firing(minute, "GradlensMFUDropped", TEXT, run="a", severity="warning")


def test_a_lasting_drop_fires_until_it_ends(check):
    inputs = [*process(0, 120), speed("400x59 200x29 400x29")]
    check(inputs, [*silent(59, 74), dropped(79), count(79, 1), *silent(96)])


def test_a_restart_that_is_slower_fires(check):
    inputs = [*process(0, 60), *process(62, 120, instance="two")]
    check([*inputs, speed("400x60 stale"), speed("_x62 100x58", "two")], [count(70, 0), count(100, 1)])


@pytest.mark.parametrize("values", ["400x59 100x7 400x52", "400x59 340x60", "100x10 400x109", "400x59 stale"])
def test_a_dip_a_small_drop_a_slow_start_and_a_gap_are_silent(check, values):
    check([*process(0, 120), speed(values)], silent(20, 65, 75, 80, 100))

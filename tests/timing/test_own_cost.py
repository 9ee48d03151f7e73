"""The one warning that the monitor takes much of the steps' time."""

from types import SimpleNamespace

import pytest

from gradlens_otel.guard import Health
from gradlens_otel.worker.cost import MUCH, OwnCost


@pytest.mark.parametrize(
    ("early", "later", "every", "expected"),
    [
        (0.5, 0.09, 1, []),
        (0.0, 0.2, 1, ["20% of these short steps' time. gradients_every=10 lowers that."]),
        (0.0, 0.2, 10, ["20% of these short steps' time."]),
    ],
)
def test_over_a_tenth_of_settled_steps_is_said_once(early, later, every, expected, monkeypatch, caplog):
    monkeypatch.setattr("gradlens_otel.worker.cost.MUCH", MUCH)
    health, spent = Health(), 0.0
    monkeypatch.setattr(Health, "seconds", property(lambda _: spent), raising=False)
    cost = OwnCost(health, every)
    for step in range(3500):
        spent += 0.002 * (early if step < 400 else later)
        cost.add([SimpleNamespace(step_seconds=0.002)])
    assert [message.partition("takes ")[2] for message in caplog.messages] == expected

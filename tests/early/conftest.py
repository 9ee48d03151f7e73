import pytest

from gradlens_otel.protection import rollback


@pytest.fixture(autouse=True)
def snapshots_at_fixed_steps(monkeypatch):
    """Their pace otherwise depends on how busy the machine is."""
    monkeypatch.setattr(rollback, "LONGEST_GAP", rollback.SHORTEST_GAP)

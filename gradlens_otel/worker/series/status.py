"""The series that describe the process and the monitor, rather than the steps."""

from gradlens_otel import catalog
from gradlens_otel._version import __version__
from gradlens_otel.catalog import LEVELS, STATES, Metric, State
from gradlens_otel.guard import Health
from gradlens_otel.records import Identity, Series, Verdict


def run_series(
    identity: Identity, torch_version: str, training: str, state: State, started: float, heartbeat: float
) -> dict[Metric, Series]:
    numbers = (identity.local_rank, identity.attempt, identity.world_size)
    info = (__version__, torch_version, identity.host, *map(str, numbers), training)
    return {
        catalog.RUN_INFO: {info: 1},
        catalog.RUN_STATE: {(other,): int(other == state) for other in STATES},
        catalog.WORLD_SIZE: {(): identity.world_size},
        catalog.RUN_START: {(): started},
        catalog.HEARTBEAT: {(): max(heartbeat, started)},
    }


def verdict_series(verdict: Verdict) -> dict[Metric, Series]:
    failure = verdict.failure
    return {
        catalog.RUN_VERDICT: {(level,): int(level == verdict.level) for level in LEVELS},
        catalog.RUN_FAILURE: {} if failure is None else {(failure.type, failure.message): 1},
    }


def phase_series(current: str, seconds: dict[str, float]) -> dict[Metric, Series]:
    return {
        catalog.PHASE: {(phase,): int(phase == current) for phase in seconds},
        catalog.PHASE_TIME: {(phase,): total for phase, total in seconds.items()},
    }


def health_series(health: Health) -> dict[Metric, Series]:
    guards = health.guards
    return {
        catalog.OVERHEAD: {(): health.seconds},
        catalog.ERRORS: {(guard.name,): guard.errors for guard in guards},
        catalog.COLLECTOR_UP: {
            (guard.name, guard.status.reason): int(not guard.status.reason) for guard in guards
        },
    }

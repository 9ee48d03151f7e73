"""The read-only routes. They all run on the server's one thread, so none is a plain `def`."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass

from fastapi import FastAPI, Request, Response
from fastapi.responses import PlainTextResponse
from starlette.types import ASGIApp

from gradlens_otel import catalog
from gradlens_otel.guard import Guard
from gradlens_otel.records import Identity, Snapshot
from gradlens_otel_exporters.encoding import to_json
from gradlens_otel_exporters.http.cache import BodyCache
from gradlens_otel_exporters.http.gate import Gate
from gradlens_otel_exporters.http.scrapers import Scrapers
from gradlens_otel_exporters.otel.instruments import supported
from gradlens_otel_exporters.otel.prometheus import CONTENT_TYPE, Exposition
from gradlens_otel_exporters.page.routes import Route


@dataclass(frozen=True)
class Source:
    """What the routes answer from."""

    identity: Identity
    snapshot: Callable[[], Snapshot]
    exposition: Exposition
    cache: BodyCache
    scrapers: Scrapers
    guard: Guard


def create_app(source: Source, page: Mapping[str, Route], token: str | None) -> ASGIApp:
    # Newer FastAPI reports on itself to the user's global OpenTelemetry providers unless told not to.
    silent = dict.fromkeys(("tracing", "metrics", "logs", "auto_configure"), False)
    app = FastAPI(openapi_url=None, **supported(FastAPI, telemetry=silent))
    app.state.source = source
    for path, route in {**ROUTES, **page}.items():
        app.add_route(path, route, methods=["GET"])
    return Gate(app, token, source.guard)


async def _metrics(request: Request) -> Response:
    source: Source = request.app.state.source
    body, state_at = await source.cache.get("metrics", lambda: source.exposition.render(source.snapshot()))
    if request.method == "GET":
        source.scrapers.served(
            (request.client and request.client.host, request.headers.get("user-agent")),
            declared="x-prometheus-scrape-timeout-seconds" in request.headers,
            state_at=state_at,
        )
    return Response(body, media_type=CONTENT_TYPE)


async def _healthz(_request: Request) -> Response:
    return PlainTextResponse("ok\n")


def _status(identity: Identity, snapshot: Snapshot) -> object:
    def value(metric: catalog.Metric) -> float | None:
        return snapshot.series.get(metric, {}).get(())

    step, phases = value(catalog.STEP), snapshot.series.get(catalog.PHASE, {})
    return asdict(identity) | {
        "state": snapshot.state,
        "verdict": asdict(snapshot.verdict),
        "phase": next((phase for (phase,), current in phases.items() if current), None),
        "step": None if step is None else int(step),
        "loss": value(catalog.LOSS),
        "gradient_norm": value(catalog.GRADIENT_NORM),
        "open_incidents": sum(incident.resolved_step is None for incident in snapshot.incidents),
    }


def _json(describe: Callable[[Identity, Snapshot], object]) -> Route:
    async def route(request: Request) -> Response:
        source: Source = request.app.state.source
        body, _ = await source.cache.get(
            describe, lambda: to_json(describe(source.identity, source.snapshot()))
        )
        return Response(body, media_type="application/json")

    return route


ROUTES: dict[str, Route] = {
    "/metrics": _metrics,
    "/healthz": _healthz,
    "/api/v1/status": _json(_status),
    "/api/v1/incidents": _json(lambda _, snapshot: [asdict(one) for one in snapshot.incidents]),
}

"""The read-only routes. They all run on the server's one thread, so none is a plain `def`."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass

from fastapi import FastAPI, Request, Response
from fastapi.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from gradlens_otel import catalog
from gradlens_otel.guard import Guard
from gradlens_otel.records import Identity, Snapshot
from gradlens_otel_exporters.encoding import to_json
from gradlens_otel_exporters.http.cache import BodyCache
from gradlens_otel_exporters.http.gate import Gate, healthz
from gradlens_otel_exporters.http.peers import is_own_user
from gradlens_otel_exporters.http.scrapers import Scrapers
from gradlens_otel_exporters.otel.instruments import supported
from gradlens_otel_exporters.otel.prometheus import CONTENT_TYPE, Exposition
from gradlens_otel_exporters.page.routes import Route

_NOT_YOURS = "This run is another user's. Its owner can share the page by giving the run a token.\n"


@dataclass(frozen=True)
class Source:
    """What the routes answer from."""

    identity: Identity
    snapshot: Callable[[], Snapshot]
    exposition: Exposition
    cache: BodyCache
    scrapers: Scrapers
    guard: Guard


def create_app(
    source: Source, page: Mapping[str, Route], token: str | None, for_others: Source | None = None
) -> ASGIApp:
    """With `for_others`, the host's other users are answered from that, and get no page."""
    # Newer FastAPI reports on itself to the user's global OpenTelemetry providers unless told not to.
    silent = dict.fromkeys(("tracing", "metrics", "logs", "auto_configure"), False)
    app = FastAPI(openapi_url=None, **supported(FastAPI, telemetry=silent))
    for path, route in {**ROUTES, **page}.items():
        app.add_route(path, route, methods=["GET"])

    async def by_user(scope: Scope, receive: Receive, send: Send) -> None:
        own = for_others is None or (scope["client"] and is_own_user(scope["client"], scope["server"]))
        answer = app if own or scope["path"] in ROUTES else PlainTextResponse(_NOT_YOURS, 403)
        await answer({**scope, "source": source if own else for_others}, receive, send)

    return Gate(by_user, token, source.guard)


async def _metrics(request: Request) -> Response:
    source: Source = request.scope["source"]
    who = (request.client and request.client.host, request.headers.get("user-agent"))
    if scrape := request.method == "GET":
        source.scrapers.asked(who, declared="x-prometheus-scrape-timeout-seconds" in request.headers)
    body, state_at = source.cache.get("metrics", lambda: source.exposition.render(source.snapshot()))
    if scrape:
        source.scrapers.served(who, state_at)
    return Response(body, media_type=CONTENT_TYPE)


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
        source: Source = request.scope["source"]
        body, _ = source.cache.get(describe, lambda: to_json(describe(source.identity, source.snapshot())))
        return Response(body, media_type="application/json")

    return route


ROUTES: dict[str, Route] = {
    "/metrics": _metrics,
    "/healthz": healthz,
    "/api/v1/status": _json(_status),
    "/api/v1/incidents": _json(lambda _, snapshot: [asdict(one) for one in snapshot.incidents]),
}

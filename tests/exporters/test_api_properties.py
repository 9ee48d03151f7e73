"""schemathesis against a live monitor on loopback. The endpoint serves no schema, so it is written here."""

import math

import pytest
import schemathesis
from hypothesis import HealthCheck, given, settings, strategies
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import (
    content_type_conformance,
    response_schema_conformance,
    status_code_conformance,
)

import gradlens_otel as gl
from gradlens_otel.catalog import KINDS, SEVERITIES, STATES
from gradlens_otel_exporters.http import limits
from gradlens_otel_exporters.page import routes
from gradlens_otel_exporters.page.views import VIEWS
from tests.support.tools import wait_for
from tests.support.training import mlp, serve, train
from tests.support.web import scrape

TEXT, WHOLE, FIGURE = {"type": "string"}, {"type": "integer"}, {"type": "number"}


def nullable(schema):
    return schema | {"nullable": True}


def record(**fields):
    return {"type": "object", "properties": fields, "required": list(fields)}


def listed(item):
    return {"type": "array", "items": item}


def one_of(*usual, otherwise=TEXT):
    return {"anyOf": [otherwise | {"enum": list(usual)}, otherwise]}


def route(schema, media="application/json", refusals=(), **parameters):
    answers = {"200": {"description": "", "content": {media: {"schema": schema}}}}
    answers |= {str(status): {"description": "", "content": {"text/plain": {}}} for status in refusals}
    answers["405"] = answers["431"] = {"description": "", "content": {"text/plain": {}}}
    query = [{"name": name, "in": "query", "schema": kind} for name, kind in parameters.items()]
    return {"get": {"parameters": query, "responses": answers}}


INCIDENT = record(
    kind=TEXT | {"enum": list(KINDS)},
    severity=TEXT | {"enum": list(SEVERITIES)},
    **dict.fromkeys(("step", "detected_step", "number"), WHOLE),
    message=TEXT,
    layer=nullable(TEXT),
    resolved_step=nullable(WHOLE),
    peak=nullable(FIGURE),
)
STATUS = record(
    **dict.fromkeys(("run", "host", "phase"), TEXT),
    **dict.fromkeys(("rank", "local_rank", "world_size", "attempt", "step", "open_incidents"), WHOLE),
    **dict.fromkeys(("loss", "gradient_norm"), nullable(FIGURE)),
    state=TEXT | {"enum": list(STATES)},
)
CURVES = listed({"type": "array", "minItems": 2, "maxItems": 2})
MATRIX = record(layers=listed(TEXT), x=TEXT, z=TEXT)
EDGE = {"anyOf": [FIGURE, TEXT | {"enum": ["nan", "inf", "-inf", "1e999", "100"]}]}
PAGE = {
    "summary": route(record(run=TEXT, incidents=listed(INCIDENT))),
    "steps": route(record(curves=CURVES), refusals=[400], first=EDGE, last=EDGE, mark=one_of("stage=late")),
    "layers": route(MATRIX, refusals=[400], first=EDGE, last=EDGE, figure=one_of("weight_norm", "steps")),
    "layer": route(record(curves=CURVES), name=one_of("0", "2")),
    "movers": route(record(layers=listed(record(layer=TEXT)))),
    "incident": route(
        record(incident=INCIDENT, curves=CURVES, layers=MATRIX),
        refusals=[400, 404],
        number=one_of(1, 2, otherwise=WHOLE),
        rank=one_of(0, otherwise=WHOLE),
    ),
    "ranks": route(record(ranks=listed(record(rank=WHOLE)))),
}
PATHS = {
    "/": route(TEXT, "text/html"),
    "/healthz": route(TEXT, "text/plain"),
    "/metrics": route(TEXT, "text/plain"),
    "/api/v1/status": route(STATUS),
    "/api/v1/incidents": route(listed(INCIDENT) | {"minItems": 1}),
    "/api/v1/page/runs": route(listed(record(name=TEXT))),
} | {f"/api/v1/page/{name}": PAGE[name] for name in VIEWS}
SCHEMA = schemathesis.openapi.from_dict(
    {"openapi": "3.0.3", "info": {"title": "gradlens-otel", "version": "1"}, "paths": PATHS}
)
CHECKS = [not_a_server_error, status_code_conformance, content_type_conformance, response_schema_conformance]


@pytest.fixture(scope="module")
def monitor(tmp_path_factory):
    model = mlp()
    with pytest.MonkeyPatch.context() as patch:
        for module in (limits, routes):  # or the server would rest between the requests
            patch.setattr(module, "CPU_SHARE", 100.0)
        with serve(model, store=True, directory=tmp_path_factory.mktemp("runs")) as monitor:
            train(model, monitor, 200)
            monitor.mark(stage="late")
            train(model, monitor, 50)
            for _ in range(20):
                monitor.log(math.nan)
            wait_for(lambda: monitor.incidents() and gl.open_run(monitor.directory).incidents())
            yield monitor
            assert not any(scrape(monitor.url).by("component", "gradlens_errors_total").values())


# Not SCHEMA.parametrize(), which gives all routes one id under this pytest.
@pytest.mark.parametrize("path", PATHS)
@settings(
    max_examples=60, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
@given(data=strategies.data())
def test_any_request_gets_a_documented_answer(monitor, path, data):
    operation = SCHEMA[path]["GET"]
    modes = list(GenerationMode) if PATHS[path]["get"]["parameters"] else [GenerationMode.POSITIVE]
    case = data.draw(strategies.one_of([operation.as_strategy(generation_mode=mode) for mode in modes]))
    case.method = data.draw(strategies.sampled_from(["GET"] * 8 + ["POST", "DELETE"]))
    response = case.call(base_url=monitor.url, proxies={"no_proxy": "127.0.0.1"})
    if case.method == "GET":
        case.validate_response(response, checks=CHECKS)
    else:
        assert response.status_code == 405

"""The page for stored runs, with no training in the process."""

import socket
from pathlib import Path

from starlette.applications import Starlette
from starlette.routing import Route

from gradlens_otel.guard import Health
from gradlens_otel_exporters.http.gate import Gate, healthz
from gradlens_otel_exporters.http.server import BackgroundServer
from gradlens_otel_exporters.page.routes import Directory, Errands, page_routes


def serve_directory(directory: Path, listener: socket.socket, token: str | None) -> BackgroundServer:
    guard = Health().guard("server", background=True)
    routes = page_routes("Runs", Directory(directory), Errands(guard, live=False)) | {"/healthz": healthz}
    app = Starlette(routes=[Route(path, route) for path, route in routes.items()])
    return BackgroundServer(Gate(app, token, guard), listener, None, guard)

"""Stands before the routes: refuses what they need not see, contains their errors and charges their time."""

import base64
import hmac
import time

from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from gradlens_otel.guard import Guard
from gradlens_otel_exporters.http.limits import MAX_HEAD_BYTES


class Gate:
    def __init__(self, app: ASGIApp, token: str | None, guard: Guard) -> None:
        self._app = app
        self._token = None if token is None else token.encode(errors="surrogateescape")
        self._guard = guard
        self._charged = 0.0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await (self._refusal(scope) or self._app)(scope, receive, send)
        except Exception as error:
            # The app has answered 500. The endpoint is never switched off, or a live run would look dead.
            self._guard.count(error)
        spent = time.thread_time()
        self._guard.seconds += spent - self._charged
        self._charged = spent

    def _refusal(self, scope: Scope) -> Response | None:
        headers = dict(scope["headers"])
        head = sum(len(name) + len(value) for name, value in scope["headers"])
        if head + len(scope["path"]) + len(scope["query_string"]) > MAX_HEAD_BYTES:
            return _refuse(431, "The request is too large.")
        if not self._admits(scope["path"], headers.get(b"authorization", b"")):
            # A browser cannot be given a bearer token, but it can ask for a password.
            browser = b"text/html" in headers.get(b"accept", b"")
            scheme = 'Basic realm="The token is the password"' if browser else "Bearer"
            return _refuse(401, "This needs the bearer token.", {"WWW-Authenticate": scheme})
        if scope["method"] not in ("GET", "HEAD"):
            return _refuse(405, "All routes are read-only.", {"Allow": "GET, HEAD"})
        if b"transfer-encoding" in headers or headers.get(b"content-length", b"0") != b"0":
            return _refuse(413, "No route takes a body.")
        return None

    def _admits(self, path: str, authorization: bytes) -> bool:
        if self._token is None or path == "/healthz":
            return True
        scheme, _, given = authorization.partition(b" ")
        if scheme.lower() == b"basic":
            try:
                return hmac.compare_digest(base64.b64decode(given).partition(b":")[2], self._token)
            except ValueError:
                return False
        return hmac.compare_digest(given.strip(), self._token) and scheme.lower() == b"bearer"


async def healthz(_request: Request) -> Response:
    return PlainTextResponse("ok\n")


def _refuse(status: int, text: str, headers: dict[str, str] | None = None) -> Response:
    """Closes the connection too, or the server would go on reading a body of any size."""
    return PlainTextResponse(text + "\n", status, {"Connection": "close"} | (headers or {}))

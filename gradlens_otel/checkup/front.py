"""Keeps a server on loopback from the host's other users, without asking its own user for a password."""

import base64
import http.client
import secrets
import socket
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from gradlens_otel_exporters.http.peers import is_own_user

# The servers take only a bcrypt hash, which Python cannot make. So the password is fixed, and the name is the secret.
PASSWORD = "gradlens"
_HASHED = "$2b$04$TRp5K5qEpSliWvzM2jvaP.MAXY0uByRKopa/BP6l/GjQnM9KdpPEu"
_OF_ONE_HOP = ("connection", "keep-alive", "transfer-encoding")


class Login:
    """It lasts across starts, so that a Grafana which was given it goes on working."""

    def __init__(self, file: Path) -> None:
        self.name = file.read_text().strip() or secrets.token_hex(16)
        file.write_text(self.name + "\n")
        self.header = "Basic " + base64.b64encode(f"{self.name}:{PASSWORD}".encode()).decode()
        self.for_clients = {"basic_auth": {"username": self.name, "password": PASSWORD}}
        self.for_servers = {"basic_auth_users": {self.name: _HASHED}}


class Front(ThreadingHTTPServer):
    """Passes requests on to `inner_port`, and adds the login to those of this user."""

    def __init__(self, port: int, login: Login) -> None:
        super().__init__(("127.0.0.1", port), _Passer)
        self.login = login
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.inner_port: int = free.getsockname()[1]


class _Passer(BaseHTTPRequestHandler):
    server: Front

    def do_GET(self) -> None:
        headers = {name.lower(): text for name, text in self.headers.items()}
        if is_own_user(self.client_address, self.connection.getsockname()):
            headers["authorization"] = self.server.login.header
        inner = http.client.HTTPConnection("127.0.0.1", self.server.inner_port)
        with closing(inner), suppress(OSError, ValueError, http.client.HTTPException):  # either end has left
            body = self.rfile.read(int(headers.get("content-length", 0)))
            inner.request(self.command, self.path, body, headers)
            answer = inner.getresponse()
            self.send_response_only(answer.status)
            for name, text in answer.getheaders():
                if name.lower() not in _OF_ONE_HOP:
                    self.send_header(name, text)
            self.end_headers()
            while part := answer.read1():
                self.wfile.write(part)

    do_HEAD = do_POST = do_PUT = do_DELETE = do_OPTIONS = do_GET

    def log_message(self, *_: object) -> None:
        pass

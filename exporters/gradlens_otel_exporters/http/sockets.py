"""The listening socket, and keeping it and its connections out of forked children.

A DataLoader worker that inherits the listener keeps the port taken after the run ends. One that inherits a
scraper's connection leaves that scraper hanging.
"""

import contextlib
import ipaddress
import os
import socket
import threading
import weakref
from collections.abc import Sequence
from typing import Any

from gradlens_otel.guard import Guard

MAX_CONNECTIONS = 64  # the trainer needs the process's file descriptors more

_private: weakref.WeakSet[socket.socket] = weakref.WeakSet()
_lock = threading.RLock()  # held over a fork, so that no socket is open and yet unlisted in the child


def keep_from_children(sock: socket.socket) -> None:
    with _lock:
        _private.add(sock)


def _drop_in_child() -> None:
    global _lock
    _lock = threading.RLock()
    descriptors = [sock.fileno() for sock in _private if sock.fileno() >= 0]
    _private.clear()
    if descriptors:
        # Closing would free numbers that the inherited socket objects close again when they are collected.
        null = os.open(os.devnull, os.O_RDWR)
        for descriptor in descriptors:
            os.dup2(null, descriptor, inheritable=False)
        os.close(null)


# Once for the process, as a fork handler cannot be removed.
os.register_at_fork(
    before=lambda: _lock.acquire(), after_in_parent=lambda: _lock.release(), after_in_child=_drop_in_child
)


class _PrivateSocket(socket.socket):
    def close(self) -> None:
        with _lock:
            super().close()


class _Listener(_PrivateSocket):
    """At its limit it drops the oldest connection, so that idle ones cannot lock a scraper out."""

    _connections: Sequence[socket.socket] = ()

    def accept(self) -> tuple[socket.socket, Any]:
        with _lock:  # brief, since the listener does not block
            accepted, address = super().accept()
            connection = _PrivateSocket(self.family, self.type, self.proto, accepted.detach())
            keep_from_children(connection)
        connections = [*(one for one in self._connections if one.fileno() >= 0), connection]
        if len(connections) > MAX_CONNECTIONS:
            with contextlib.suppress(OSError):  # the event loop sees this as a hang-up, and closes it
                connections.pop(0).shutdown(socket.SHUT_RDWR)
        self._connections = connections
        return connection, address


def listen(host: str, port: int, local_rank: int, guard: Guard) -> socket.socket:
    """Bind in the caller's thread, so that trouble is known at once. A busy port gives way to a free one."""
    wanted = port + local_rank if port else 0
    try:
        listener = bind(host, wanted)
    except (OSError, OverflowError) as error:
        try:
            listener = bind(host, 0)
        except OSError as cause:
            raise OSError(f"cannot listen on host {host!r}: {cause.strerror or cause}") from None
        why, instead = getattr(error, "strerror", error), listener.getsockname()[1]
        moved = f"port {wanted} cannot be used ({why}), so the endpoint is on port {instead}."
        guard.status.say_once("port", f"{moved} Point Prometheus there, or set another port.")
    cluster = {"KUBERNETES_SERVICE_HOST": "Kubernetes", "SLURM_JOB_ID": "Slurm"}
    for variable, name in cluster.items():
        if os.environ.get(variable) and on_loopback(listener):
            hidden = "its endpoint is on loopback, which Prometheus cannot reach from elsewhere"
            message = f"this job runs under {name}, but {hidden}. Set GRADLENS_HOST=0.0.0.0."
            guard.status.say_once("loopback", message)
    return listener


def on_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def address_of(listener: socket.socket, scheme: str) -> str:
    """An address that works from this machine."""
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"


def bind(host: str, port: int) -> socket.socket:
    found = socket.getaddrinfo(host.strip("[]"), 0, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
    family, kind, protocol, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    with _lock:
        listener = _Listener(family, kind, protocol)
        keep_from_children(listener)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((address[0], port, *address[2:]))
        listener.listen()
        listener.setblocking(False)
    except BaseException:
        listener.close()
        raise
    return listener

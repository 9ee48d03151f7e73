"""Whose process is at the other end of a connection on loopback, which all users of a host can reach."""

import os
import socket
import struct
import sys
from collections.abc import Sequence
from ipaddress import ip_address
from typing import Any

# From sock_diag(7): a request for one socket, and the places of its owner and inode in the answer.
_NETLINK_SOCK_DIAG, _BY_FAMILY, _REQUEST, _ANY = 4, 20, 1, 0xFFFFFFFF
_OWNER_AT = 80


def is_own_user(client: Sequence[Any], server: Sequence[Any]) -> bool:
    """Root counts as the user, and so does everyone on a system that cannot tell. Both are a host and a port."""
    if (owner := _owner(client, server)) is not None:
        return owner in (0, os.geteuid())
    return _owner(server, client) is None


def _owner(near: Sequence[Any], far: Sequence[Any]) -> int | None:
    if sys.platform != "linux":
        return None
    source, target = ip_address(near[0]), ip_address(far[0])
    family = socket.AF_INET if source.version == 4 else socket.AF_INET6
    request = (
        struct.pack("=BBxxI", family, socket.IPPROTO_TCP, _ANY)
        + struct.pack("!HH16s16s", near[1], far[1], source.packed, target.packed)
        + struct.pack("=III", 0, _ANY, _ANY)
    )
    try:
        with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
            kernel.settimeout(1)
            kernel.send(struct.pack("=IHHII", 16 + len(request), _BY_FAMILY, _REQUEST, 0, 0) + request)
            answer = kernel.recv(4096)
    except OSError:
        return None
    if struct.unpack_from("=H", answer, 4)[0] != _BY_FAMILY:
        return None
    owner, inode = struct.unpack_from("=II", answer, _OWNER_AT)
    return int(owner) if inode else None  # a socket that has been closed reads as root's

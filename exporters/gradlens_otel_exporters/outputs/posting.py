"""One POST to an address that is a secret."""

import base64
from typing import NamedTuple
from urllib.parse import unquote
from urllib.request import getproxies, proxy_bypass

import urllib3
from urllib3.exceptions import LocationValueError
from urllib3.util import Url, parse_url

from gradlens_otel._version import __version__
from gradlens_otel_exporters.outputs.threads import held_back

TIMEOUT_SECONDS = 10.0

_PASSING = {408, 429, *range(500, 600)}
# What these log holds the address.
_MODULES = ("connection", "connectionpool", "poolmanager", "response", "util.retry")
_LOGGERS = [f"urllib3.{name}" for name in _MODULES]


class Undelivered(NamedTuple):
    cause: str  # which never holds the address
    may_pass: bool
    status: int | None = None


def post_json(address: str, body: bytes) -> Undelivered | None:
    """None if the receiver took it."""
    try:
        with held_back(_LOGGERS):
            status = _post(address.strip(), body)
    except Exception as error:  # its own text may quote the address
        cause = getattr(error.__context__, "strerror", None) or type(error).__name__
        return Undelivered(cause, may_pass=not isinstance(error, LocationValueError))
    return None if 200 <= status < 300 else Undelivered(f"HTTP status {status}", status in _PASSING, status)


def _post(address: str, body: bytes) -> int:
    """The connection is closed, so that there is none for a forked worker to inherit."""
    url, headers = _split(address, "Authorization")
    headers |= {"Content-Type": "application/json", "User-Agent": f"gradlens-otel/{__version__}"}
    pool = urllib3.PoolManager(retries=False, timeout=TIMEOUT_SECONDS)
    if (name := getproxies().get(str(url.scheme))) and not proxy_bypass(str(url.netloc)):
        proxy, login = _split(name if "://" in name else f"http://{name}", "Proxy-Authorization")
        pool = urllib3.ProxyManager(proxy.url, proxy_headers=login, retries=False, timeout=TIMEOUT_SECONDS)
    with pool:
        answer = pool.urlopen(
            "POST", url.url, redirect=False, body=body, headers=headers, preload_content=False
        )
        answer.close()
    return answer.status


def _split(address: str, header: str) -> tuple[Url, dict[str, str]]:
    """The address without its user and password, and those as a header."""
    url = parse_url(address)
    credentials = base64.b64encode(unquote(url.auth or "").encode()).decode()
    return url._replace(auth=None), {header: f"Basic {credentials}"} if credentials else {}

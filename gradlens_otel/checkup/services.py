"""Whether a live endpoint answers, and whether Prometheus would page for it."""

import base64
import http.client
import json
import re
import ssl
from collections.abc import Iterator
from typing import Any, NamedTuple
from urllib.parse import unquote, urlencode, urlsplit

from gradlens_otel import catalog
from gradlens_otel.checkup import Result
from gradlens_otel.config import Settings
from gradlens_otel.rules.alerts import alert_rules
from gradlens_otel.rules.options import RuleOptions
from gradlens_otel_exporters.encoding import run_label

TIMEOUT_SECONDS = 10
MAX_BYTES = 200_000_000

_MALFORMED = (ValueError, LookupError, TypeError, AttributeError)  # an answer from some other program
_SCRAPE = (
    "Add the address to a scrape job, as in deploy/prometheus/prometheus.yml. From another machine the run needs "
    'GRADLENS_HOST=0.0.0.0; under the chart, its pod needs the label gradlens-otel/scrape: "true" and the ports.'
)
_RULES = (
    "Add deploy/prometheus/alerts.yml (`gradlens-otel assets DIR` writes it) to rule_files, and reload. Under the "
    "chart, set operator.labels to what Prometheus's ruleSelector asks for."
)


class Process(NamedTuple):
    run: str
    rank: int
    port: int | None


class _Refused(OSError):
    def __init__(self, status: int) -> None:
        super().__init__(f"HTTP status {status}")
        self.status = status


def check_endpoint(url: str, token: str | None) -> tuple[Result, Process | None]:
    url = url.removesuffix("/metrics")
    try:
        status = json.loads(_get(url, "/api/v1/status", token))
        process = Process(status["run"], status["rank"], urlsplit(url).port)
        detail = f"run {process.run}, rank {process.rank}, is {status['state']} at step {status['step'] or 0}"
        metrics = _get(url, "/metrics", token).decode(errors="replace")
    except (OSError, *_MALFORMED) as error:
        fix = "Start the run, and give the address that it prints. From another machine it needs GRADLENS_HOST=0.0.0.0."
        if isinstance(error, _Refused) and error.status == 401:
            fix = "Set GRADLENS_TOKEN or GRADLENS_TOKEN_FILE as the run has it."
        return _no_answer("endpoint", "a monitor", error, fix), None
    if str(catalog.RUN_STATE) not in metrics:
        fix = "Unset OTEL_SDK_DISABLED for the job."
        return Result("endpoint", "failed", f"{detail}, but /metrics is empty", fix), process
    return _with_engine(detail, metrics), process


def _with_engine(detail: str, metrics: str) -> Result:
    if engine := re.search(rf'^{catalog.ENGINE_INFO}{{.*\bengine="(\w+)"', metrics, re.MULTILINE):
        detail += f", under the engine {engine[1]}"
    down = rf'^{catalog.COLLECTOR_UP}{{collector="(?:gradients|ranks)",.*\breason="(\w+)"'
    if (reason := re.search(down, metrics, re.MULTILINE)) is None:
        return Result("endpoint", "ok", detail)
    fix = "The job's log says why, and docs/distributed.md what each engine needs."
    return Result("endpoint", "warning", f"{detail}, and lacks gradient figures ({reason[1]})", fix)


def check_prometheus(url: str, process: Process | None) -> Iterator[Result]:
    try:
        version = _api(url, "status/buildinfo")["version"]
        yield Result("prometheus", "ok", f"Prometheus {version}")
        yield _scraping(url, process)
        yield _rules(url)
        yield _alertmanager([one["url"] for one in _api(url, "alertmanagers")["activeAlertmanagers"]])
    except (OSError, *_MALFORMED) as error:
        fix = "Give the address of Prometheus's own page, such as http://localhost:9090, with any user:password@."
        yield _no_answer("prometheus", "Prometheus", error, fix)


def _scraping(url: str, process: Process | None) -> Result:
    found = [one["metric"] for one in _api(url, "query", query=f"{catalog.RUN_STATE} == 1")["result"]]
    if process:
        wanted = (run_label(process.run), str(process.rank))
        found = [one for one in found if (one.get("run"), one.get("rank")) == wanted]
    if found:
        runs = sorted({one.get("run", "") for one in found})
        return Result("scraping", "ok", f"Prometheus has current metrics of {', '.join(runs[:10])}")
    port = process.port if process else Settings.port
    failing = [one for one in _api(url, "targets", state="active")["activeTargets"] if one["lastError"]]
    errors = [
        f"{target['scrapeUrl']}: {target['lastError']}"
        for target in failing
        if urlsplit(target["scrapeUrl"]).port == port or (not process and "gradlens" in target["scrapePool"])
    ]
    detail = f"Prometheus has no current metrics of {f'run {process.run}' if process else 'any run'}"
    fix = _SCRAPE
    if errors:
        detail += f"; {errors[0]}"
        if "401" in errors[0].partition(": ")[2].split():
            fix = "Give the scrape job the token, under `authorization`, or the chart its token.secretName."
    return Result("scraping", "failed", detail, fix)


def _rules(url: str) -> Result:
    wanted = {rule["alert"] for rule in alert_rules(RuleOptions())}
    groups = _api(url, "rules", type="alert")["groups"]
    loaded = {rule["name"]: rule for group in groups for rule in group["rules"] if rule["name"] in wanted}
    if not loaded:
        return Result("rules", "failed", "none of the alerts is loaded", _RULES)
    for name, rule in loaded.items():
        if rule.get("lastError"):
            fix = "If each run is scraped twice, remove one scrape job. Otherwise restore the shipped rule."
            return Result("rules", "failed", f"{name} cannot be evaluated: {rule['lastError']}", fix)
    if absent := sorted(wanted - set(loaded)):
        return Result("rules", "warning", f"not loaded: {', '.join(absent)}", _RULES)
    return Result("rules", "ok", f"all {len(wanted)} alerts are loaded")


def _alertmanager(urls: list[str]) -> Result:
    """Prometheus lists one that it was told of, whether or not it runs."""
    detail = "Prometheus knows none, so alerts reach nobody"
    fix = "Add one under `alerting`, as in deploy/prometheus/prometheus.yml."
    for url in urls[:3]:
        base = url.partition("/api/")[0]
        sends = f"Prometheus sends alerts to {urlsplit(base).netloc.rpartition('@')[2]}"
        try:
            _get(base, "/-/ready")
            return Result("alertmanager", "ok", f"{sends}, which answers")
        except OSError as error:
            if isinstance(error, _Refused) and error.status == 401:
                return Result("alertmanager", "ok", f"{sends}, which asks for a login")
            detail = f"{sends}, which does not answer from here: {error}"
        fix = "Start it. If only Prometheus can reach it, check its prometheus_notifications_errors_total."
    return Result("alertmanager", "warning", detail, fix)


def _no_answer(check: str, who: str, error: Exception, fix: str) -> Result:
    if isinstance(error, ssl.SSLCertVerificationError):
        fix = "Name the certificate's authority in SSL_CERT_FILE, and use a host name that it covers."
    cause = error if isinstance(error, OSError) else "something else answers there"
    return Result(check, "failed", f"no answer from {who}: {cause}", fix)


def _api(url: str, path: str, **parameters: str) -> Any:
    return json.loads(_get(url, f"/api/v1/{path}?{urlencode(parameters)}"))["data"]


def _get(url: str, path: str, token: str | None = None) -> bytes:
    """Straight to the address given, with no proxy and no redirect, since a token may go along."""
    parts = urlsplit(url)
    credentials, _, host = parts.netloc.rpartition("@")
    headers = {}
    if credentials:
        headers["Authorization"] = b"Basic " + base64.b64encode(unquote(credentials).encode())
    elif token:
        headers["Authorization"] = b"Bearer " + token.encode(errors="surrogateescape")
    kind = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
    connection = kind(host, timeout=TIMEOUT_SECONDS)
    try:
        connection.request("GET", parts.path.rstrip("/") + path, headers=headers)
        response = connection.getresponse()
        if response.status != 200:
            raise _Refused(response.status)
        return response.read(MAX_BYTES)
    except http.client.HTTPException as error:
        raise OSError(f"it does not speak {parts.scheme} ({type(error).__name__})") from None
    finally:
        connection.close()

"""Whether a run that starts here, with this environment, can be monitored. It contacts nothing."""

import os
import platform
from collections.abc import Iterator
from importlib import import_module, metadata

from gradlens_otel._version import __version__
from gradlens_otel.checkup import Result
from gradlens_otel.config import SettingError, Settings
from gradlens_otel.paths import absolute
from gradlens_otel_exporters.exporters import otlp_wanted
from gradlens_otel_exporters.http.access import read_token, tls_context
from gradlens_otel_exporters.http.sockets import bind

_OLDEST_TORCH = (2, 4)


def check_packages() -> Iterator[Result]:
    yield Result("python", "ok", f"Python {platform.python_version()}, gradlens-otel {__version__}")
    need = f"Install torch {'.'.join(map(str, _OLDEST_TORCH))} or newer."
    try:
        version = import_module("torch").__version__
    except Exception as error:  # a broken build raises all sorts
        yield Result("torch", "failed", f"torch cannot be imported: {error}", need)
    else:
        fits = version >= _OLDEST_TORCH
        yield Result("torch", "ok" if fits else "failed", f"torch {version}", None if fits else need)
    try:
        import_module("gradlens_otel_exporters.outputs.endpoint")
    except Exception as error:
        fix = "Run `pip check`. OpenTelemetry's SDK and its Prometheus exporter must be of one release."
        yield Result("server", "failed", f"the endpoint's libraries cannot be imported: {error}", fix)
    else:
        names = ("opentelemetry-sdk", "fastapi", "uvicorn")
        yield Result("server", "ok", ", ".join(f"{name} {metadata.version(name)}" for name in names))


def check_outputs(settings: Settings, *, port: bool) -> Iterator[Result]:
    if not settings.enabled:
        yield Result("enabled", "warning", "the monitor is switched off", "Unset GRADLENS_ENABLED.")
    if os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        detail = "OTEL_SDK_DISABLED is true, so there are no metrics"
        yield Result("sdk", "failed", detail, "Unset it for the job.")
    if settings.serve:
        if port:
            yield _port(settings)
        yield _access(settings)
    for name in ("directory",) * settings.store + ("file_sd", "textfile"):
        if folder := getattr(settings, name):
            yield _folder(name, folder)
    if otlp_wanted():
        try:
            import_module("gradlens_otel_exporters.outputs.otlp").exporter_class()
        except (ImportError, ValueError) as error:
            yield Result("otlp", "failed", str(error), "Mend that, or set OTEL_METRICS_EXPORTER=none.")
        else:
            yield Result("otlp", "ok", "the exporter is installed; the collector was not contacted")


def _port(settings: Settings) -> Result:
    host = settings.host.strip("[]")
    try:
        bind(host, 0).close()
    except (OSError, ValueError) as error:
        fix = "Set GRADLENS_HOST to an address of this machine, or to 0.0.0.0."
        return Result("port", "failed", f"cannot listen on {host}: {error}", fix)
    try:
        bind(host, settings.port).close()
    except OSError:
        fix = "If that is not a run of yours, set GRADLENS_PORT. Otherwise pass its address as --endpoint."
        detail = f"port {settings.port} is taken, so a new run would move to another"
        return Result("port", "warning", detail, fix)
    return Result("port", "ok", f"a run can listen on {host}, port {settings.port}")


def _access(settings: Settings) -> Result:
    try:
        token, tls = read_token(settings), tls_context(settings)
    except SettingError as error:
        return Result("access", "failed", str(error), "Mend the file, or unset the setting.")
    if settings.host.startswith("127.") or settings.host.strip("[]") in ("localhost", "::1"):
        if os.environ.get("KUBERNETES_SERVICE_HOST") or os.environ.get("SLURM_JOB_ID"):
            detail = "this is a cluster job, and Prometheus cannot reach its loopback from elsewhere"
            return Result("access", "warning", detail, "Set GRADLENS_HOST=0.0.0.0.")
        return Result("access", "ok", "only this machine can read the endpoint")
    who = "whoever has the token" if token else "anyone on the network"
    return Result("access", "ok", f"{who} can read the endpoint, {'with' if tls else 'without'} TLS")


def _folder(setting: str, path: str) -> Result:
    fix = f"Set GRADLENS_{setting.upper()} to a folder that you can write."
    try:
        folder = absolute(path)
    except OSError as error:
        return Result(setting, "failed", f"{path} cannot be found: {error.strerror}", fix)
    existing = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    if existing.is_dir() and os.access(existing, os.W_OK | os.X_OK):
        return Result(setting, "ok", f"{folder} can be written")
    return Result(setting, "failed", f"{existing} is not a folder that can be written", fix)

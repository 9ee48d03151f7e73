"""The endpoint's token and certificate. Trouble with either raises, so nothing is served without them."""

import ssl
from pathlib import Path

from gradlens_otel.bounds import PastLimit, read_text
from gradlens_otel.config import SettingError, Settings
from gradlens_otel.paths import absolute

_TOKEN_BYTES = 32_768
_PEM_BYTES = 1 << 20


def read_token(settings: Settings) -> str | None:
    if settings.token_file is None:
        return settings.token and settings.token.strip()
    path = absolute(settings.token_file)
    try:
        token = read_text(path, _TOKEN_BYTES).strip()
    except PastLimit as error:
        raise SettingError(f"token_file {settings.token_file} {error}.") from None
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", "it is not text")
        raise SettingError(f"token_file {settings.token_file} cannot be read: {cause}.") from None
    if len(token.splitlines()) != 1:
        raise SettingError(f"token_file {settings.token_file} must hold the token, on one line.")
    return token


def tls_context(settings: Settings) -> ssl.SSLContext | None:
    if settings.tls_certificate is None:
        return None

    def no_password() -> str:  # OpenSSL would ask on the terminal, and hang the job
        raise OSError("the key is encrypted")

    certificate = absolute(settings.tls_certificate)
    key = absolute(settings.tls_key) if settings.tls_key else certificate
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    try:
        _check_pem(certificate)
        _check_pem(key)
        context.load_cert_chain(certificate, key, no_password)
    except OSError as error:
        pair = f"tls_certificate {certificate} and tls_key {key}"
        raise SettingError(f"{pair} must be a matching pair, as PEM: {error}") from None
    return context


def _check_pem(path: Path) -> None:
    """OpenSSL would wait for ever on a named pipe or a device. The pipe of a shell's <(...) has its writer."""
    size = path.stat().st_size
    if not (path.is_fifo() and path.is_relative_to("/dev")) and (not path.is_file() or size > _PEM_BYTES):
        raise OSError(f"{path} is not a file of at most {_PEM_BYTES:,} bytes")

"""The endpoint's token and certificate. Trouble with either raises, so nothing is served without them."""

import ssl

from gradlens_otel.config import SettingError, Settings
from gradlens_otel.paths import absolute


def read_token(settings: Settings) -> str | None:
    if settings.token_file is None:
        return settings.token and settings.token.strip()
    path = absolute(settings.token_file)
    try:
        raw = path.read_bytes()
        token = raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig").strip()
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
        context.load_cert_chain(certificate, key, no_password)
    except OSError as error:
        raise SettingError(
            f"tls_certificate {certificate} and tls_key {key} must be a matching pair, as PEM: {error}"
        ) from None
    return context

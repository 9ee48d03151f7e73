"""gradlens-otel serve"""

import threading
from contextlib import suppress
from pathlib import Path

import click

from gradlens_otel.cli.stored import BadInput, refusing


@click.command()
@click.argument("directory", required=False, type=click.Path(path_type=Path))
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option(
    "--port", type=click.IntRange(0, 65535), default=19639, show_default=True, help="0 takes a free one."
)
def serve(directory: Path | None, host: str, port: int) -> None:
    """Show stored runs in the browser. DIRECTORY holds runs, or is one; by default it is gradlens-runs.

    With GRADLENS_TOKEN or GRADLENS_TOKEN_FILE, the browser asks for the token as a password.
    """
    from gradlens_otel.config import load_settings
    from gradlens_otel_exporters.http.access import read_token
    from gradlens_otel_exporters.http.sockets import address_of, bind, on_loopback
    from gradlens_otel_exporters.page.serving import serve_directory

    with refusing():
        settings = load_settings({})
        token, directory = read_token(settings), (directory or Path(settings.directory)).expanduser()
    if not directory.is_dir():
        raise BadInput(f"{directory} is not a directory. Name the one that holds the runs.")
    try:
        listener = bind(host, port)
    except OSError as error:
        message = f"Cannot listen on {host}, port {port}: {error.strerror}. Try another --port."
        raise BadInput(message) from None
    if token is None and not on_loopback(listener):
        warning = "Anyone who can reach this port can read the runs. GRADLENS_TOKEN sets a password."
        click.echo(warning, err=True)
    url, server = address_of(listener, "http"), serve_directory(directory, listener, token)
    click.echo(f"The runs in {click.format_filename(directory)} are at {url} until Ctrl-C.")
    with suppress(KeyboardInterrupt):
        threading.Event().wait()
    server.stop()

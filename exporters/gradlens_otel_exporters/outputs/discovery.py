"""Announces the endpoint in a folder that Prometheus reads with `file_sd_configs`."""

import ipaddress
from typing import Any
from urllib.parse import urlsplit

from gradlens_otel_exporters.encoding import encodable, to_json
from gradlens_otel_exporters.outputs.base import Context
from gradlens_otel_exporters.outputs.folders import SharedFile
from gradlens_otel_exporters.outputs.threads import Repeater

RENEW_SECONDS = 60.0
STALE_SECONDS = 600.0


class Announcement(Repeater):
    """Lasts until it is closed. A killed process's is removed by a later one."""

    def __init__(self, context: Context) -> None:
        endpoint: Any = context.outputs.get("server")
        if endpoint is None:
            raise LookupError("there is no endpoint to announce")
        identity, directory, parts = context.identity, str(context.settings.file_sd), urlsplit(endpoint.url)
        everywhere = ipaddress.ip_address(endpoint.bound_to).is_unspecified
        target = f"{identity.host}:{parts.port}" if everywhere else parts.netloc
        meta = {"__meta_gradlens_run": encodable(identity.run), "__meta_gradlens_rank": str(identity.rank)}
        labels = {"__scheme__": parts.scheme} | meta
        self._content = to_json([{"targets": [target], "labels": labels}])
        # Named for the port and not the run, so that the port's next user replaces what a killed one left.
        self._file = SharedFile(directory, f"{identity.host}-{parts.port}", ".json", STALE_SECONDS)
        self._tidies = identity.local_rank == 0
        super().__init__(context.guard, RENEW_SECONDS, self._renew, self._withdraw)

    def _renew(self) -> None:
        self._file.write(self._content)
        if self._tidies:
            self._file.remove_stale_neighbours()

    def _withdraw(self) -> None:
        self._file.path.unlink(missing_ok=True)

"""Writes the metrics for node_exporter's textfile collector, for hosts where no port may be opened."""

import time
from dataclasses import replace

from gradlens_otel import catalog
from gradlens_otel.records import Update
from gradlens_otel_exporters.otel.prometheus import Exposition
from gradlens_otel_exporters.outputs.base import Context
from gradlens_otel_exporters.outputs.folders import SharedFile
from gradlens_otel_exporters.outputs.threads import Repeater
from gradlens_otel_exporters.privacy import without_paths

INTERVAL_SECONDS = 15.0
STALE_SECONDS = 3600.0
AUTOMATIC_LINGER_SECONDS = 65.0  # nothing tells when the file is read, and Prometheus's default is a minute
# torchrun and Slurm kill 30 seconds after a stop, which would leave the fault in the file for good.
STOPPED_LINGER_SECONDS = 20.0

# The file outlives the process, so in the end it holds only what stays true.
_LASTING: tuple[catalog.Metric, ...] = (
    catalog.RUN_INFO,
    catalog.RUN_STATE,
    catalog.RUN_VERDICT,
    catalog.RUN_FAILURE,
    catalog.RUN_START,
    catalog.HEARTBEAT,
    catalog.STEP,
)


class Textfile(Repeater):
    def __init__(self, context: Context) -> None:
        self._snapshot, self._linger = context.snapshot, context.settings.linger
        # node_exporter merges all files, and refuses a series that two of them hold.
        self._exposition = Exposition(context, target_info=False)
        name = f"{context.identity.run}-{context.identity.rank}"
        self._file = SharedFile(str(context.settings.textfile), name, ".prom", STALE_SECONDS)
        super().__init__(context.guard, INTERVAL_SECONDS, self._renew, self._leave)

    def publish(self, update: Update) -> None:
        self._exposition.publish(update)
        super().publish(update)

    def linger(self, ended: float) -> None:
        """A fault that ended the run stays in the file for long enough to be scraped."""
        active = (last := self._snapshot()).series.get(catalog.INCIDENT_ACTIVE, {})
        if any(value and severity == "critical" for (_, severity), value in active.items()):
            automatic = STOPPED_LINGER_SECONDS if last.state == "stopped" else AUTOMATIC_LINGER_SECONDS
            until = ended + (automatic if self._linger is None else self._linger)
            time.sleep(max(0.0, until - time.monotonic()))

    def _renew(self) -> None:
        self._file.write(self._exposition.render(without_paths(self._snapshot())))
        self._file.remove_stale_neighbours()

    def _leave(self) -> None:
        final = without_paths(self._snapshot())
        lasting = {metric: final.series.get(metric, {}) for metric in _LASTING}
        self._file.write(self._exposition.render(replace(final, series=lasting)))

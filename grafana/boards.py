from gradlens_otel.catalog import Metric
from grafana.fleet import FLEET
from grafana.layers import LAYERS
from grafana.ranks import RANKS
from grafana.run import RUN_BOARD

BOARDS = (FLEET, RUN_BOARD, LAYERS, RANKS)

# Metrics that are on no panel on purpose, each with the reason. A test fails on any other that is on none.
ON_NO_PANEL: dict[Metric, str] = {}

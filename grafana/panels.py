"""The few plain kinds of panel that the dashboards use. A description says what bad looks like."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from grafana_foundation_sdk.builders import bargauge, common, dashboard, heatmap, prometheus, stat, timeseries
from grafana_foundation_sdk.builders import table as tables
from grafana_foundation_sdk.models import common as enums
from grafana_foundation_sdk.models import dashboard as models
from grafana_foundation_sdk.models.heatmap import HeatmapColorMode
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

from grafana.queries import STATUSES

Panel = Any  # the SDK's builders share their methods, and no base class

DATASOURCE = models.DataSourceRef(type_val="prometheus", uid="${datasource}")

_STATUS_NAMES = models.ValueMap(
    {
        str(code): models.ValueMappingResult(name, colour, index=place)
        for place, (name, (code, colour)) in enumerate(STATUSES.items())
    }
)
_RUN_LINK = {
    "title": "Open this run",
    "url": "/d/gradlens-run?var-run=${__value.raw:percentencode}"
    "&var-namespace=${__data.fields.namespace:percentencode}&var-job=${__data.fields.job:percentencode}"
    "&${datasource:queryparam}&${__url_time_range}",
}
_SEVERITIES = models.ValueMap(
    {
        name: models.ValueMappingResult(name, colour, index=place)
        for place, (name, colour) in enumerate((("critical", "red"), ("warning", "orange")))
    }
)
_COLOURED = {"custom.cellOptions": {"type": "color-text"}}
# How a label's column is shown, where it differs. Narrow ones leave the room to the message.
_LABELS: dict[str, dict[str, object]] = {
    "run": {"links": [_RUN_LINK], "custom.minWidth": 160},
    "severity": {"mappings": [_SEVERITIES], "custom.width": 80, **_COLOURED},
    "kind": {"custom.width": 170},
    "alertname": {"custom.minWidth": 230},
    "cause": {"custom.width": 150},
    "rank": {"custom.width": 60},
    "number": {"custom.width": 75},
    "checkpoint": {"custom.width": 95},
    "ending": {"custom.minWidth": 170},
    # Grafana 11 reads the first wrapText, and later ones the second.
    "message": {
        "custom.minWidth": 420,
        "custom.cellOptions": {"type": "auto", "wrapText": True},
        "custom.wrapText": True,
    },
}
_DECIMALS = {"sci": 2}


class Column(NamedTuple):
    query: str
    unit: str = "none"
    decimals: int | None = None
    sorts: bool = False  # the rows, highest first


def graph(
    title: str, description: str, unit: str, lines: Mapping[str, str], *, log: bool = False, width: int = 12
) -> Panel:
    """Lines over time. The keys of `lines` are legends, such as `rank {{rank}}`."""
    panel = _panel(timeseries.Panel(), title, description, unit, width, 8)
    panel.legend(
        common.VizLegendOptions()
        .show_legend(True)
        .display_mode(enums.LegendDisplayMode.LIST)
        .placement(enums.LegendPlacement.BOTTOM)
    )
    if unit == "percentunit":  # or a share that is always 0 gets an axis up to 10000%
        panel.axis_soft_min(0).axis_soft_max(0.01)
    if log:
        panel.scale_distribution(common.ScaleDistributionConfig().type(enums.ScaleDistribution.LOG).log(10))
    return panel.targets(
        [
            _query(query, place).legend_format(legend).range()
            for place, (legend, query) in enumerate(lines.items())
        ]
    )


def number(title: str, description: str, unit: str, query: str, *, legend: str = "") -> Panel:
    """The value now or, with a legend, that text."""
    panel = _panel(stat.Panel(), title, description, unit, 4, 4).with_target(
        _query(query).legend_format(legend).instant()
    )
    panel.reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"])).graph_mode(
        enums.BigValueGraphMode.NONE
    )
    text = enums.BigValueTextMode.NAME if legend else enums.BigValueTextMode.VALUE
    return panel.text_mode(text).color_mode(enums.BigValueColorMode.NONE)


def status(title: str, description: str, query: str) -> Panel:
    return (
        number(title, description, "none", query)
        .mappings([_STATUS_NAMES])
        .color_mode(enums.BigValueColorMode.BACKGROUND)
        .color_scheme(_fixed("purple"))  # for no data, which Grafana would show in green
        .no_value("No data")
    )


def table(
    title: str,
    description: str,
    labels: tuple[str, ...],
    columns: Mapping[str, Column],
    *,
    empty: str = "-",
    height: int = 7,
    width: int = 24,
) -> Panel:
    """A row for each set of `labels`, which the queries group by. A column named Status shows `status()`."""
    panel = _panel(tables.Panel(), title, description, "none", width, height).no_value(empty)
    panel.min_width(70).color_scheme(_fixed("text"))
    names = {}
    for place, (name, column) in enumerate(columns.items()):
        query = _query(column.query, place).format(PromQueryFormat.TABLE).instant()
        names[f"Value #{query.build().ref_id}" if len(columns) > 1 else "Value"] = name
        settings: dict[str, object] = {"unit": column.unit, "custom.minWidth": max(70, 8 * len(name) + 16)}
        if column.decimals is not None:
            settings["decimals"] = column.decimals
        if name == "Status":
            settings |= {"mappings": [_STATUS_NAMES], "custom.minWidth": 95, **_COLOURED}
        if column.unit == "dateTimeAsIso":
            settings["custom.width"] = 180
        elif len(columns) == 1:
            settings["custom.width"] = settings["custom.minWidth"]
        if name == "Status" or column.sorts:
            panel.sort_by([common.TableSortByFieldState().display_name(name).desc(True)])
        panel.with_target(query).override_by_name(
            name, [models.DynamicConfigValue(*one) for one in settings.items()]
        )
    for label in (label for label in labels if label in _LABELS):
        panel.override_by_name(label, [models.DynamicConfigValue(*one) for one in _LABELS[label].items()])
    layout = {
        "excludeByName": {"Time": True},
        "indexByName": {name: place for place, name in enumerate((*labels, *names))},
        "renameByName": names,
    }
    steps = {"merge": {}, "organize": layout}
    return panel.transformations(
        [models.DataTransformerConfig(name, options=one) for name, one in steps.items()]
    )


def picture(title: str, description: str, unit: str, query: str, *, share: bool = False) -> Panel:
    """A row for each value of the label `row`, in its order, over time. A share is coloured from 0 to 1."""
    panel = _panel(heatmap.Panel(), title, description, unit, 12, 12).max_data_points(200)
    colours = heatmap.HeatmapColorOptions().mode(HeatmapColorMode.SCHEME).scheme("Viridis").steps(64)
    panel.color(colours.min(0).max(1) if share else colours).calculate(False).cell_gap(0)
    panel.filter_values(heatmap.FilterValueRange().le(-1000))  # by default, zero and below are hidden
    panel.cell_values(heatmap.CellValues().unit(unit)).y_axis(heatmap.YAxisConfig().reverse(True))
    panel.show_legend().mode(enums.TooltipDisplayMode.SINGLE)
    return panel.with_target(_query(query).legend_format("{{row}}").range())


def bars(title: str, description: str, unit: str, legend: str, query: str) -> Panel:
    panel = (
        _panel(bargauge.Panel(), title, description, unit, 6, 9)
        .min(0)
        .display_name("${__field.labels." + legend + "}")
    )
    panel.orientation(enums.VizOrientation.HORIZONTAL).display_mode(enums.BarGaugeDisplayMode.BASIC)
    panel.color_scheme(_fixed("blue"))
    return panel.reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"])).with_target(
        _query(query).instant()
    )


def _fixed(colour: str) -> dashboard.FieldColor:
    return dashboard.FieldColor().mode(models.FieldColorModeId.FIXED).fixed_color(colour)


def _panel(panel: Panel, title: str, description: str, unit: str, width: int, height: int) -> Panel:
    if unit in _DECIMALS:
        panel.decimals(_DECIMALS[unit])
    return (
        panel.title(title)
        .description(description)
        .unit(unit)
        .span(width)
        .height(height)
        .datasource(DATASOURCE)
    )


def _query(expression: str, place: int = 0) -> prometheus.Dataquery:
    return prometheus.Dataquery().expr(expression).ref_id(chr(ord("A") + place)).datasource(DATASOURCE)

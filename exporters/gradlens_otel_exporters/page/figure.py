"""A run's overview as one Plotly figure."""

import html
from typing import Any

import numpy as np

from gradlens_otel.history.store.reader import Reader
from gradlens_otel.history.store.schema import METRIC
from gradlens_otel_exporters.encoding import encodable
from gradlens_otel_exporters.page.curves import MOST_SAMPLES, curves, heat, objective_of, throughput_of
from gradlens_otel_exporters.page.views import in_model_order

_COLOURS = {"critical": "#d1242f", "warning": "#bf8700"}
_LOGARITHMIC = ("gradient_norm", "activation_rms", "update_ratio")
_HEAT_MAPS = (*_LOGARITHMIC, "dead_units")


def overview(reader: Reader) -> Any:
    from plotly.subplots import make_subplots

    found, figures = curves(reader, most_metrics=1), reader.figures()
    lines = [*filter(None, [objective_of(reader, found)]), "loss", "grad_norm", throughput_of(found)]
    lines.append("learning_rate")
    maps = [name for name in _HEAT_MAPS if name in figures]
    titles = [_text(name.removeprefix(METRIC)) for name in lines]
    titles += [f"{name} by layer{', log10' * (name in _LOGARITHMIC)}" for name in maps]
    heights = [1.0] * len(lines) + [1.6] * len(maps)
    figure = make_subplots(
        len(titles), 1, shared_xaxes=True, subplot_titles=titles, row_heights=heights, vertical_spacing=0.035
    )
    for row, name in enumerate(lines, 1):
        for curve in found.get(name, []):
            line = {"color": "#9aa4b0" if curve.redone else "#2563eb", "width": 1.2}
            values = np.where(np.isfinite(curve.values), curve.values, np.nan)
            shown = {"name": titles[row - 1], "mode": "lines", "line": line}
            figure.add_scatter(x=curve.steps, y=values, **shown, row=row, col=1)
        if name in ("loss", "grad_norm") and not any((one.values <= 0).any() for one in found.get(name, [])):
            figure.update_yaxes(type="log", tickformat="~g", nticks=4, row=row, col=1)
        else:
            figure.update_yaxes(rangemode="tozero", row=row, col=1)
    for row, name in enumerate(maps, len(lines) + 1):
        table = heat(in_model_order(reader, reader.not_redone(name, most_rows=MOST_SAMPLES)), 300)
        with np.errstate(all="ignore"):
            values = np.log10(table.values) if name in _LOGARITHMIC else table.values
        low, high = figure.get_subplot(row, 1).yaxis.domain
        figure.add_heatmap(
            x=table.steps,
            y=[_text(layer) for layer in table.columns],
            z=np.where(np.isfinite(values), values, np.nan),
            name=name,
            colorscale="Viridis",
            **({} if name in _LOGARITHMIC else {"zmin": 0, "zmax": 1}),
            colorbar={"y": (low + high) / 2, "len": high - low, "thickness": 10},
            row=row,
            col=1,
        )
        figure.update_yaxes(type="category", autorange="reversed", row=row, col=1)
    serious = [one.incident for one in reader.incidents() if one.incident.severity in _COLOURS]
    for incident in serious[-50:]:
        colour, step = _COLOURS[incident.severity], incident.step
        line = {"color": colour, "width": 1}
        figure.add_shape(type="line", x0=step, x1=step, y0=0, y1=1, yref="paper", line=line)
        figure.add_annotation(
            x=step,
            y=1,
            yref="paper",
            text=_text(incident.kind),
            hovertext=_text(incident.message),
            showarrow=False,
            xanchor="left",
            font={"color": colour},
        )
    figure.update_xaxes(title="step", row=len(titles), col=1)
    title, height = _text(reader.attempt.run), int(150 * sum(heights)) + 150
    return figure.update_layout(title=title, height=height, showlegend=False, template="plotly_white")


def _text(name: str) -> str:
    """Plotly reads some HTML in labels."""
    return html.escape(encodable(name), quote=False)

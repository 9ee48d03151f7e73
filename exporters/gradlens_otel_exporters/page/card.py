"""A live monitor in a notebook: its verdict and its latest curves, as HTML that needs no script."""

import html
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gradlens_otel.diagnosis.explanation import Explanations
from gradlens_otel_exporters.encoding import encodable
from gradlens_otel_exporters.page.curves import cut_down

_WIDTH, _HEIGHT = 640, 90


def card(run: str, explanations: Explanations, history: Mapping[str, list[Any]], url: str | None) -> str:
    link = f' <a href="{_text(url)}" target="_blank">Open its page</a>' if url else ""
    text = f'<pre style="white-space:pre-wrap">{_text(repr(explanations))}</pre>'
    loss = _curve("Loss", history["step"], history["loss"])
    norm = _curve("Gradient norm", history["step"], history["global_grad_norm"])
    return f"<div><b>{_text(run)}</b>{link}{text}{loss}{norm}</div>"


def _curve(title: str, steps: Sequence[int], values: Sequence[float | None]) -> str:
    pairs = zip(steps, values, strict=True)
    known = [(step, value) for step, value in pairs if value is not None and math.isfinite(value)]
    if not known:
        return ""
    table = np.array(known, float)
    x, y = cut_down(table[:, 0], table[:, 1], _WIDTH)
    logarithmic = bool(0 < 20 * y.min() < y.max())
    across, up = ((one - one.min()) / (np.ptp(one) or 1) for one in (x, np.log(y) if logarithmic else y))
    points = " ".join(map("{:.1f},{:.1f}".format, _WIDTH * across, 2 + (_HEIGHT - 4) * (1 - up)))
    return (
        f"<div>{title}, from {y.min():.4g} to {y.max():.4g}{' on a log scale' * logarithmic}, "
        f"in steps {x[0]:,.0f} to {x[-1]:,.0f}</div>"
        f'<svg role="img" aria-label="{title}" viewBox="0 0 {_WIDTH} {_HEIGHT}" style="max-width:{_WIDTH}px">'
        f'<polyline fill="none" stroke="#3b82f6" points="{points}"/></svg>'
    )


def _text(text: str) -> str:
    return html.escape(encodable(text))

"""Figures as people read them."""

from typing import Any

_COUNTS = ("", " K", " M", " G", " T", " P", " E")
_BYTES = (" B", " KiB", " MiB", " GiB", " TiB", " PiB")
_TIMES = (" ns", " us", " ms", " s")


def cell(column: str, value: Any, units: bool) -> str:
    """A column's name gives its unit."""
    if value is None:
        return "-"
    if isinstance(value, tuple):
        texts = (("x".join(map(str, one)) or "scalar") if isinstance(one, tuple) else one for one in value)
        return ", ".join(map(str, texts))
    if not units or not is_number(value):
        return str(value)
    if column.endswith("_bytes"):
        return _scaled(value, 1024, _BYTES)
    if column.startswith("latency"):
        return _scaled(value * 1e9, 1000, _TIMES)
    return _scaled(value, 1000, _COUNTS) + ("/s" if column == "throughput" else "")


def is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _scaled(value: float, base: int, names: tuple[str, ...]) -> str:
    place = 0
    while abs(value) >= base - 0.5 and place < len(names) - 1:
        value, place = value / base, place + 1
    return (f"{value:.0f}" if abs(value) >= 100 else f"{value:.3g}") + names[place]

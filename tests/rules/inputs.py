"""Input series for promtool's tests, with one sample a minute."""

import json


def series(name, values, **labels):
    quoted = (f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in labels.items())
    return {"series": f"{name}{{{','.join(quoted)}}}", "values": values}


def incident(kind, severity, first, last, *, step=1234567, layer="blocks.7", end="0x20", **labels):
    """An incident that is active from minute `first` to minute `last`."""
    labels = {"run": "a", "rank": "0", "kind": kind} | labels
    before, span, where = "_ " * first, last - first, {"layer": layer} if layer else {}
    return [
        series("gradlens_incident_active", f"{'0 ' * first}1x{span} {end}", severity=severity, **labels),
        series("gradlens_incident_onset_step", f"{before}{step}x{span} stale", **labels),
        series("gradlens_incident_info", f"{before}1x{span} stale", message="It hurts.", **where, **labels),
    ]


def process(first, last, final="running", *, pushed=False, frozen=False, world=1, **labels):
    """A process that is seen from minute `first` to minute `last`, when its state is `final`."""
    labels = {"run": "a", "rank": "0", "instance": "one"} | labels
    before, span, end = "_ " * first, last - first, "" if pushed else " stale"
    beats = f"{first * 60 + 1}+{0 if frozen else 60}x{span}"
    return [
        *(
            series(
                "gradlens_run_state",
                f"{before}{int(state == 'running')}x{span - 1} {int(state == final)}{end}",
                state=state,
                **labels,
            )
            for state in ("running", "finished", "stopped", "failed")
        ),
        series("gradlens_run_start_timestamp_seconds", f"{before}{first * 60}x{span}{end}", **labels),
        series("gradlens_heartbeat_timestamp_seconds", f"{before}{beats}{end}", **labels),
        series("gradlens_world_size", f"{before}{world}x{span}{end}", **labels),
        series(
            "gradlens_run_info",
            f"{before}1x{span}{end}",
            host=f"n{labels['rank']}",
            world_size=str(world),
            **labels,
        ),
        series("gradlens_steps_total", f"{before}0+100x{span}{end}", **labels),
        series("gradlens_step", f"{before}0+100x{span}{end}", **labels),
    ]

"""The figures, and the targets. `clean` holds each script's uninterrupted run."""

from statistics import mean, median

from benchmarks.survival.cases import KILLS

FINISHED_PERCENT = 95
START_SECONDS = 2


def line(outcome, clean):
    case = outcome.case
    if outcome.finished:
        end = "finished, " + ("same weights" if outcome.equals(clean[case.script]) else "OTHER WEIGHTS")
    else:
        ends = {None: "ended at the time limit", 0: "exit 0 without finite weights"}
        end = ends.get(outcome.status, f"exit {outcome.status}")
    return (
        f"{case.script:9} {case.fault:5} at step {case.step:3} on rank {case.rank}: "
        f"{outcome.seconds:5.1f} s, starts: {outcome.starts}, {end}"
    )


def summary(outcomes, clean):
    finished, kills = [one for one in outcomes if one.finished], _kills(outcomes)
    same = sum(one.equals(clean[one.case.script]) for one in finished)
    goodputs = [clean[one.case.script].seconds / one.seconds for one in finished]
    return {
        "finished unattended": f"{len(finished)} of {len(outcomes)}",
        "same weights, bit for bit": f"{same} of {len(outcomes)}",
        "goodput": f"{sum(goodputs) / len(outcomes):.0%}",
        "goodput of those that finished": f"{mean(goodputs):.0%}" if goodputs else "-",
        "from a kill to the next start": _spread(one.seconds_to_start for one in kills),
        "from a kill to the next step": _spread(one.seconds_to_step for one in kills),
    }


def misses(outcomes, clean):
    finished = [one for one in outcomes if one.finished]
    if len(finished) * 100 < FINISHED_PERCENT * len(outcomes):
        yield f"Only {len(finished)} of {len(outcomes)} runs finished."
    for one in outcomes:
        if not one.struck:
            yield f"{one.case} never met its fault."
        if one.finished and not one.equals(clean[one.case.script]):
            yield f"{one.case} ended with other weights."
    for one in _kills(outcomes):
        if one.seconds_to_start is not None and one.seconds_to_start >= START_SECONDS:
            yield f"{one.case} took {one.seconds_to_start:.2f} s to start again."


def _kills(outcomes):
    return [one for one in outcomes if one.case.fault in KILLS]


def _spread(seconds):
    known = [one for one in seconds if one is not None]
    return f"median {median(known):.2f} s, worst {max(known):.2f} s, of {len(known)}" if known else "-"

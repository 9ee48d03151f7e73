"""One run: is it healthy, and if not, what and since when."""

from gradlens_otel import catalog
from grafana.frame import Board
from grafana.panels import Column, graph, number, status, table
from grafana.queries import this_run as of

_STEPS = f"max({of.rate(catalog.STEPS)})"
_LOSS = f"avg({of(catalog.LOSS)})"
_BUCKETS = f"sum by (le) ({of.rate(f'{catalog.STEP_DURATION}_bucket')})"
MEAN_STEP_TIME = (
    f"{of.rate(f'{catalog.STEP_DURATION}_sum')} / ({of.rate(f'{catalog.STEP_DURATION}_count')} > 0)"
)

_ATTEMPT = "number, ending, steps, checkpoint"
TIME_BY_PART = (
    "Where the time goes",
    "Share of time by part, as the mean over ranks. compile, gc and ranks lie inside the others. "
    "Bad: much in anything but forward, backward and optimizer.",
    "percentunit",
    {"{{part}}": f"avg by (part) ({of.rate(catalog.STEP_PART_TIME)})"},
)

RUN_BOARD = Board(
    "Run",
    "Whether one run is healthy, and its main figures.",
    {
        "Health": [
            status(
                "Status",
                "Bad: Dead (crashed or killed), Frozen (it no longer reports), Crash loop, Critical or Warning. "
                "Unknown: there is no step yet, or the monitor cannot judge.",
                of.status(),
            ),
            number(
                "Phase",
                "Where the ranks are now. Bad: startup or data for minutes on end.",
                "none",
                f"group by (phase) ({of(catalog.PHASE)} == 1)",
                legend="{{phase}}",
            ),
            number("Step", "The last logged step. Bad: it stands still.", "locale", of.step()),
            number("Since the last step", "Bad: many times the usual step time.", "s", of.since_last_step()),
            number(
                "Loss now",
                "The mean over ranks. Bad: no value in a running job, which means NaN.",
                "none",
                _LOSS,
            ),
            number(
                "Started",
                "The last start. Bad: later than you started the job, so it has restarted.",
                "dateTimeFromNow",
                f"max({of.last(catalog.RUN_START)}) * 1000",
            ),
            table(
                "Open incidents",
                "Each as the rank that had it first tells it. Bad: any row that is critical.",
                ("severity", "kind", "layer", "rank", "cause", "message"),
                {"From step": Column(of.incidents("severity, kind, layer, rank, cause, message"), "locale")},
                empty="None",
                height=7,
            ),
            table(
                "Alerts",
                "What Prometheus is firing for this run, which includes what a run cannot say of itself. Bad: any row.",
                ("severity", "alertname"),
                {"Alerts": Column(f"count by (severity, alertname) ({of.alerts()})")},
                empty="None",
                height=4,
                width=8,
            ),
            table(
                "Exceptions",
                "What ended a process in this time range. Bad: any row.",
                ("exception", "rank", "message"),
                {
                    "Processes": Column(
                        f"count by (exception, rank, message) ({of.last(catalog.RUN_FAILURE)})"
                    )
                },
                empty="None",
                height=4,
                width=16,
            ),
        ],
        "Training": [
            graph(
                "Loss",
                "The mean over ranks, at each scrape. Bad: a rise that stays, a sudden fall, or a gap (NaN).",
                "none",
                {"loss": _LOSS, "highest": f"max({of.peak(catalog.LOSS)})"},
            ),
            graph(
                "Gradient norm",
                "Before clipping. The maximum covers every step, so it shows spikes between scrapes. Bad: a "
                "climb of ten times or more that stays, or a slide towards zero.",
                "sci",
                {
                    "last step": f"max({of(catalog.GRADIENT_NORM)})",
                    "highest": f"max({of.peak(catalog.GRADIENT_NORM_MAX)})",
                },
                log=True,
            ),
            graph(
                "Learning rate",
                "Bad: zero, or a jump at a restart.",
                "sci",
                {"group {{group}}": f"max by (group) ({of.peak(catalog.LEARNING_RATE)})"},
            ),
            graph(
                "Objective",
                "The held-out loss or the reward, as the mean over ranks. Bad: it gives back what it had gained.",
                "none",
                {"{{name}}": f"avg by (name) ({of(catalog.OBJECTIVE)})"},
            ),
            graph(
                "Your metrics",
                "Metrics and named losses, as the mean over ranks. Bad: a gap, which means NaN or infinity.",
                "none",
                {"{{name}}": f"avg by (name) ({of(catalog.CUSTOM)})"},
                width=24,
            ),
        ],
        "Throughput and memory": [
            graph(
                "Throughput",
                "A second, over all ranks. Bad: a fall that stays.",
                "short",
                {
                    "steps": _STEPS,
                    "samples": f"sum({of.rate(catalog.SAMPLES)})",
                    "tokens": f"sum({of.rate(catalog.TOKENS)})",
                },
                log=True,
            ),
            graph(*TIME_BY_PART),
            graph(
                "Step time",
                "The percentile is estimated from coarse buckets. Bad: a rising mean, or a tail far above it.",
                "s",
                {
                    "mean": f"avg({MEAN_STEP_TIME})",
                    "99th percentile": f"histogram_quantile(0.99, {_BUCKETS})",
                },
            ),
            graph(
                "Memory",
                "Of the rank that uses most. Bad: a steady climb.",
                "bytes",
                {
                    "host": f"max({of.peak(catalog.HOST_MEMORY)})",
                    "GPU": f"max({of.peak(catalog.GPU_MEMORY_ALLOCATED)})",
                },
            ),
        ],
        "Checkpoints and restarts": [
            graph(
                "Progress",
                "Bad: the step falls back again and again to a first step that does not rise, which is a crash loop.",
                "locale",
                {
                    "step": f"max({of.peak(catalog.STEP)})",
                    "first step of the attempt": f"max({of.peak(catalog.FIRST_STEP)})",
                    "last healthy checkpoint": f"max({of(catalog.CHECKPOINT_STEP)})",
                },
            ),
            table(
                "Earlier attempts",
                "How each ended, and the step of the checkpoint that the next went on from. Bad: the same "
                "checkpoint again and again.",
                tuple(_ATTEMPT.split(", ")),
                {
                    "Ended": Column(
                        f"max by ({_ATTEMPT}) ({of.last(catalog.EARLIER_ATTEMPT)}) * 1000",
                        "dateTimeAsIso",
                        sorts=True,
                    )
                },
                empty="None",
                height=8,
                width=12,
            ),
            graph(
                "Work at risk",
                "In steps. A sawtooth is healthy. Bad: it keeps climbing, or many steps were done twice.",
                "short",
                {
                    "since a healthy checkpoint": f"max({of(catalog.STEP)}) - max({of(catalog.CHECKPOINT_STEP)})",
                    "done twice": f"max({of(catalog.REDONE_STEPS)})",
                },
            ),
            graph(
                "Time since a checkpoint",
                "Only if the run reports its checkpoints. Bad: far above the longest recent wait.",
                "s",
                {
                    "now": f"min({of(catalog.CHECKPOINT_AGE)})",
                    "longest recent wait": f"max({of(catalog.CHECKPOINT_INTERVAL)})",
                },
            ),
            graph(
                "Goodput",
                "The share of time since the first start that went into lasting steps. Bad: a fall at each restart.",
                "percentunit",
                {"goodput": f"min({of(catalog.GOODPUT)})"},
            ),
            graph(
                "Accelerator-hours lost",
                "Since the run first started, with one accelerator for each rank. Bad: a rise.",
                "short",
                {"{{reason}}": f"sum by (reason) ({of(catalog.LOST_TIME)}) / 3600"},
            ),
        ],
        "Efficiency": [
            graph(
                "MFU",
                "The mean over ranks. If it is absent, Parts on the Ranks dashboard says why. Bad: a fall that stays.",
                "percentunit",
                {"MFU": f"avg({of(catalog.MFU)})"},
            ),
            graph(
                "Model FLOP/s",
                "Over all ranks, without recomputation. Bad: a fall that stays.",
                "flops",
                {"model": f"sum({of(catalog.MODEL_FLOPS)})", "peak": f"sum({of(catalog.PEAK_FLOPS)})"},
            ),
        ],
        "Faults": [
            table(
                "Incident history",
                "Those of this time range, newest first. Bad: the same kind again and again.",
                ("severity", "kind", "layer", "step"),
                {"Detected": Column(of.history("severity, kind, layer, step"), "dateTimeAsIso", sorts=True)},
                empty="None",
                height=6,
            ),
            table(
                "What the incidents said",
                "Those of this time range, also of a run that has ended. For a NaN or a spike, the message names "
                "the operation and the batch. Bad: any row.",
                ("kind", "layer", "message"),
                {"Ranks": Column(f"count by (kind, layer, message) ({of.last(catalog.INCIDENT_INFO)})")},
                empty="None",
            ),
            graph(
                "Incidents opened",
                "A minute, on the worst rank, lone spikes included. Bad: spikes that come ever more often.",
                "short",
                {
                    "{{kind}}, {{severity}}": f"60 * max by (kind, severity) ({of.rate(catalog.INCIDENTS)}) > 0"
                },
                width=8,
            ),
            graph(
                "Non-finite and skipped steps",
                "As a share of steps. A loss scaler skips now and then. Bad: anything non-finite, or many skips.",
                "percentunit",
                {
                    "non-finite {{source}}": f"max by (source) ({of.rate(catalog.NONFINITE_STEPS)})"
                    f" / on () group_left () ({_STEPS} > 0)",
                    "skipped": f"max({of.rate(catalog.SKIPPED_STEPS)}) / ({_STEPS} > 0)",
                },
                width=8,
            ),
            graph(
                "Protection",
                "A minute, with the setting protect. Bad: skips that keep coming, or several rollbacks.",
                "short",
                {"{{action}}": f"60 * max by (action) ({of.rate(catalog.PROTECTION_ACTIONS)})"},
                width=8,
            ),
            graph(
                "Loss scale",
                "Only with a GradScaler. A sawtooth is healthy. Bad: a slide towards 1.",
                "short",
                {"scale": f"min({of(catalog.LOSS_SCALE.metric)})"},
                log=True,
                width=8,
            ),
        ],
    },
)

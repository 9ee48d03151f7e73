"""Every metric, declared once. Instruments, rules, dashboards and docs/metrics.md come from here.

A name must come out the same by scraping and through OTLP. So the unit `1` goes only on names that end in
`.ratio`, and a name holds a unit word only as its own unit, at its end.
"""

from dataclasses import dataclass

_UNIT_SUFFIXES = {
    "s": "_seconds",
    "By": "_bytes",
    "W": "_watts",
    "Cel": "_celsius",
    "{flop}/s": "_per_second",
}


@dataclass(frozen=True, eq=False)
class Metric:
    """One instrument. Each of its series also carries `run` and `rank`."""

    name: str
    description: str
    unit: str = ""
    labels: tuple[str, ...] = ()

    @property
    def prometheus_name(self) -> str:
        suffix = _UNIT_SUFFIXES.get(self.unit, "")
        return self.name.replace(".", "_").removesuffix(suffix) + suffix

    def __str__(self) -> str:
        return self.prometheus_name


class Gauge(Metric):
    """A current value."""


class Counter(Metric):
    """A total that starts at 0 and only grows."""

    @property
    def prometheus_name(self) -> str:
        return super().prometheus_name + "_total"


@dataclass(frozen=True, eq=False)
class Histogram(Metric):
    """A distribution over fixed buckets."""

    buckets: tuple[float, ...] = ()


RUN_INFO = Gauge(
    "gradlens.run.info",
    "Always 1. The labels describe this process.",
    labels=("version", "torch_version", "host", "local_rank", "attempt", "world_size", "training"),
)
ENGINE_INFO = Gauge(
    "gradlens.engine.info",
    "Always 1. The engine that was found: plain, ddp, fsdp1, fsdp2, dtensor, pipelining, deepspeed or megatron.",
    labels=("engine",),
)
RUN_STATE = Gauge(
    "gradlens.run.state",
    "1 for the run's state and 0 for the others: running, finished, stopped or failed.",
    labels=("state",),
)
RUN_VERDICT = Gauge(
    "gradlens.run.verdict",
    "1 for this rank's verdict and 0 for the others: healthy, recovered, unknown, warning or critical.",
    labels=("verdict",),
)
RUN_FAILURE = Gauge(
    "gradlens.run.failure.info",
    "Always 1, once an exception has ended the run. For annotations only.",
    labels=("exception", "message"),
)
WORLD_SIZE = Gauge("gradlens.world_size", "Ranks that the job was started with.")
RUN_START = Gauge("gradlens.run.start.timestamp", "When this process began to be monitored.", "s")
HEARTBEAT = Gauge(
    "gradlens.heartbeat.timestamp",
    "When the monitor's worker last looked at the run. It stands still if the whole process is frozen.",
    "s",
)

STEP = Gauge("gradlens.step", "Number of the last logged step.")
STEPS = Counter("gradlens.steps", "Steps logged by this process.")
PLANNED_STEPS = Gauge("gradlens.planned_steps", "The step at which the run is to end, if it was given.")
LAST_STEP = Gauge("gradlens.last_step.timestamp", "When the last step was logged.", "s")
STEP_DURATION = Histogram(
    "gradlens.step.duration",
    "Time from one logged step to the next, without declared phases and pauses.",
    "s",
    buckets=(0.003, 0.01, 0.03, 0.1, 0.2, 0.5, 1, 2, 5, 10, 30, 120),
)
SAMPLES = Counter("gradlens.samples", "Samples passed to log(). Absent until it is given some.")
TOKENS = Counter("gradlens.tokens", "Tokens passed to log(). Absent until it is given some.")
MODEL_FLOPS = Gauge(
    "gradlens.model.flops",
    "FLOPs of forward and backward over the steps' time, in the last minute. Recomputation is left out.",
    "{flop}/s",
)
PEAK_FLOPS = Gauge(
    "gradlens.peak.flops", "What this rank's devices could do at most, in the run's precision.", "{flop}/s"
)
MFU = Gauge("gradlens.mfu.ratio", "Model FLOPs utilisation: the model's FLOP/s over the peak.", "1")
PHASE = Gauge(
    "gradlens.phase",
    "1 for where the loop is: startup, train, data, paused or a name given to phase().",
    labels=("phase",),
)
PHASE_TIME = Counter(
    "gradlens.phase.seconds",
    "Time spent in each phase. The phase data is the wait for a DataLoader, or for what track() wraps.",
    "s",
    ("phase",),
)
STEP_PART_TIME = Counter(
    "gradlens.step.part.seconds",
    "Time by part. The steps are data, forward, backward, optimizer and other, inside which lie compile, gc and "
    "ranks. Phases such as eval and checkpoint are beside the steps.",
    "s",
    ("part",),
)

LOSS = Gauge("gradlens.loss", "Loss of the last step. Absent while not finite.")
LEARNING_RATE = Gauge("gradlens.learning_rate", "Learning rate of each parameter group.", labels=("group",))
CUSTOM = Gauge(
    "gradlens.custom",
    "Metrics passed to log() or log_metrics(), and named losses as loss/NAME. Absent while not finite.",
    labels=("name",),
)
OBJECTIVE = Gauge("gradlens.objective", "The metric that says whether the run succeeds.", labels=("name",))
GRADIENT_NORM = Gauge(
    "gradlens.gradient.norm",
    "L2 norm of the whole gradient: accumulated, reduced over ranks, unscaled and before clipping.",
)
GRADIENT_NORM_MAX = Gauge(
    "gradlens.gradient.norm.max", "Largest finite whole-gradient norm of any step in the last two minutes."
)
NONFINITE_STEPS = Counter(
    "gradlens.nonfinite_steps",
    "Steps with NaN or infinity in the loss, a gradient or a weight. A scaler's skips are not counted.",
    labels=("source",),
)
SKIPPED_STEPS = Counter("gradlens.skipped_steps", "Steps that a GradScaler skipped for overflow.")

LAYER_INFO = Gauge(
    "gradlens.layer.info",
    "Always 1. The label position has three digits, and sorts the layers into model order.",
    labels=("layer", "position"),
)

HOST_MEMORY = Gauge("gradlens.host.memory", "Resident memory of the training process.", "By")
GPU_MEMORY_ALLOCATED = Gauge(
    "gradlens.gpu.memory.allocated", "GPU memory that tensors occupy.", "By", ("device",)
)
GPU_MEMORY_RESERVED = Gauge(
    "gradlens.gpu.memory.reserved", "GPU memory that torch's allocator holds.", "By", ("device",)
)
GPU_MEMORY_PEAK = Gauge(
    "gradlens.gpu.memory.peak",
    "Most GPU memory that tensors occupied since the trainer last reset the figure.",
    "By",
    ("device",),
)
GPU_ALLOCATOR_RETRIES = Counter(
    "gradlens.gpu.allocator.retries",
    "Allocations that worked only after the allocator emptied its cache.",
    labels=("device",),
)
GPU_OUT_OF_MEMORY = Counter("gradlens.gpu.out_of_memory", "Out-of-memory errors.", labels=("device",))
GPU_INFO = Gauge(
    "gradlens.gpu.info", "Always 1. The label uuid is DCGM's UUID.", labels=("device", "uuid", "name")
)
GPU_UTILIZATION = Gauge(
    "gradlens.gpu.utilization.ratio", "Share of time in which a kernel ran, from NVML.", "1", ("device",)
)
GPU_POWER = Gauge("gradlens.gpu.power", "The GPU's power draw, from NVML.", "W", ("device",))
GPU_TEMPERATURE = Gauge("gradlens.gpu.temperature", "The GPU's temperature, from NVML.", "Cel", ("device",))

RANK_WAIT = Counter(
    "gradlens.rank.wait",
    "Time spent waiting for other ranks, partly sampled. A straggler waits the least.",
    "s",
)
RANK_COLLECTIVES = Gauge(
    "gradlens.rank.collectives",
    "Collectives entered in live groups. In a hang, the rank that stopped first has the fewest.",
)

CHECKPOINT_STEP = Gauge(
    "gradlens.checkpoint.healthy_step", "Step of the last healthy checkpoint that is still there."
)
CHECKPOINT_AGE = Gauge(
    "gradlens.checkpoint.age", "Time since the last checkpoint, or since a restart after one.", "s"
)
CHECKPOINT_INTERVAL = Gauge(
    "gradlens.checkpoint.interval", "The longest wait for any of the last five checkpoints.", "s"
)
GOODPUT = Gauge(
    "gradlens.goodput.ratio",
    "Share of the time since the run first started, across restarts, that went into steps that still count.",
    "1",
)
LOST_TIME = Gauge(
    "gradlens.lost_time",
    "This rank's time lost since the run first started: to a stall, to a restart, or in ruined steps.",
    "s",
    labels=("reason",),
)
FIRST_STEP = Gauge(
    "gradlens.first_step", "The first step of this process. It shows whether a restart got further."
)
EARLIER_ATTEMPT = Gauge(
    "gradlens.attempt.end.timestamp",
    "When each of the last ten attempts before this one ended, how, and the step of the checkpoint that the "
    "next went on from. Only rank 0 has it, from its store.",
    "s",
    labels=("number", "ending", "steps", "checkpoint"),
)
REDONE_STEPS = Gauge("gradlens.redone_steps", "Steps whose work was lost to restarts and rollbacks.")

INCIDENTS = Counter("gradlens.incidents", "Incidents opened so far.", labels=("kind", "severity"))
INCIDENT_ACTIVE = Gauge(
    "gradlens.incident.active",
    "1 while an incident is open. A brief one is held for two minutes, so that a slow scrape sees it.",
    labels=("kind", "severity"),
)
INCIDENT_INFO = Gauge(
    "gradlens.incident.info",
    "Always 1, for each active incident: the layer where it began, and its message. For annotations only.",
    labels=("kind", "layer", "message"),
)
INCIDENT_ONSET = Gauge(
    "gradlens.incident.onset_step", "Step at which each active incident began.", labels=("kind",)
)
INCIDENT_START = Gauge(
    "gradlens.incident.start.timestamp",
    "When each active incident was detected. `step` is its onset.",
    "s",
    labels=("kind", "severity", "layer", "step"),
)
INCIDENT_CAUSE = Gauge(
    "gradlens.incident.cause",
    "Always 1, for each active incident whose evidence points to a cause: its name and summary.",
    labels=("kind", "cause", "summary"),
)
INCIDENT_OWN_LOSS = Gauge(
    "gradlens.incident.own_loss",
    "With several ranks: 1 if this rank's loss was non-finite or outlying at the incident's onset, else 0.",
    labels=("kind",),
)

PROTECTION_ACTIONS = Counter(
    "gradlens.protection.actions",
    "Updates skipped and rollbacks made, with the setting protect.",
    labels=("action",),
)
OVERHEAD = Counter("gradlens.overhead", "Time that the monitor itself took, on all threads.", "s")
ERRORS = Counter("gradlens.errors", "Errors contained inside the monitor.", labels=("component",))
DROPPED = Counter("gradlens.dropped_steps", "Steps whose detail was dropped because the worker fell behind.")
COLLECTOR_UP = Gauge(
    "gradlens.collector.up",
    "1 while a part of the monitor works. At 0, reason says why: errors, or what it cannot read.",
    labels=("collector", "reason"),
)

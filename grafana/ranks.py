"""One run's processes, and the monitor itself."""

from gradlens_otel import catalog
from gradlens_otel.rules.promql import lag
from grafana.frame import Board
from grafana.panels import Column, graph, picture, table
from grafana.queries import this_run as of
from grafana.run import MEAN_STEP_TIME, TIME_BY_PART

_PROCESS = ("rank", "host", "local_rank", "world_size", "attempt", "version", "torch_version")
_HEARTBEAT = of(catalog.HEARTBEAT)
_DATA_WAIT = of.rate(catalog.PHASE_TIME, 'phase="data"')


def _worst_ranks(query: str) -> str:
    """A line for each of a thousand ranks would show nothing."""
    return f"topk(10, max by (rank) ({query}))"


_DRIFT = 'kind="replica_drift"'


def _of_each_process(query: str) -> str:
    described = f"{query} * on (rank) group_right () {of(catalog.RUN_INFO)}"
    return f"max by ({', '.join(_PROCESS)}) ({described})"


def _from_dcgm(metric: str) -> str:
    """By rank. DCGM's label is `UUID`, and the monitor has it from nvidia-ml-py."""
    theirs = f'max by (uuid) (label_replace({metric}, "uuid", "$1", "UUID", "(.+)"))'
    return f"max by (rank) ({of(catalog.GPU_INFO)} * on (uuid) group_left () {theirs})"


RANKS = Board(
    "Ranks",
    "Where one run's processes spend time and memory. A graph by rank shows the ten highest at each moment.",
    {
        "Processes": [
            table(
                "Ranks",
                "Bad: fewer rows than world_size, one rank at another step, or an old heartbeat. In a hang, the "
                "rank with the fewest collectives stopped first. In an incident, 1 marks a bad loss at its onset.",
                _PROCESS,
                {
                    "Step": Column(_of_each_process(f"max by (rank) ({of(catalog.STEP)})"), "locale"),
                    "Collectives": Column(
                        _of_each_process(f"max by (rank) ({of(catalog.RANK_COLLECTIVES)})"), "locale"
                    ),
                    "Bad loss": Column(_of_each_process(f"max by (rank) ({of(catalog.INCIDENT_OWN_LOSS)})")),
                    "Heartbeat age": Column(
                        _of_each_process(
                            f"clamp_min(max by (rank) (timestamp({_HEARTBEAT}) - {_HEARTBEAT}), 0)"
                        ),
                        "s",
                    ),
                },
            ),
            table(
                "Engine",
                "How the ranks train. Bad: plain on several ranks, where gradients need read_gradients().",
                ("engine",),
                {"Ranks": Column(f"count by (engine) ({of(catalog.ENGINE_INFO)})")},
                height=4,
                width=12,
            ),
            table(
                "Replicas that differ",
                "The ranks that see other weights on a data-parallel replica. Bad: any row.",
                ("layer", "message"),
                {"Ranks": Column(f"count by (layer, message) ({of(catalog.INCIDENT_INFO, _DRIFT)})")},
                empty="None",
                height=4,
                width=12,
            ),
        ],
        "Time": [
            graph(
                "Phases",
                "Share of time, as the mean over ranks. Bad: anything but train taking a growing share.",
                "percentunit",
                {"{{phase}}": f"avg by (phase) ({of.rate(catalog.PHASE_TIME)})"},
            ),
            graph(*TIME_BY_PART),
            graph(
                "Step time by rank",
                "Ranks that wait for each other have equal step times. Bad: all rise together.",
                "s",
                {"rank {{rank}}": _worst_ranks(MEAN_STEP_TIME)},
                width=24,
            ),
        ],
        "Stragglers": [
            graph(
                "Time that a rank keeps the others waiting",
                "Their wait for other ranks less its own, as a share of time. Bad: one rank that stays above 20%.",
                "percentunit",
                {"rank {{rank}}": _worst_ranks(lag(of.selector, "$__rate_interval"))},
                width=24,
            ),
            picture(
                "Wait for data",
                "Share of time, in a DataLoader or in track(). Bad: one bright row, as the others wait for it.",
                "percentunit",
                f'max by (row) (label_replace({_DATA_WAIT}, "row", "$1", "rank", "(.*)"))',
                share=True,
            ),
            graph(
                "Wait for data, over the median rank's",
                "As a share of time. Bad: one rank that stays above 5%.",
                "percentunit",
                {"rank {{rank}}": _worst_ranks(f"{_DATA_WAIT} - scalar(quantile(0.5, {_DATA_WAIT}))")},
            ).height(12),
        ],
        "Memory": [
            graph(
                "Host memory",
                "Without the loader's workers. Bad: a steady climb.",
                "bytes",
                {"rank {{rank}}": _worst_ranks(of(catalog.HOST_MEMORY))},
                width=8,
            ),
            graph(
                "GPU memory",
                "Of the rank that uses most. Bad: a peak near the device's size, or reserved far above the peak.",
                "bytes",
                {
                    "allocated": f"max({of(catalog.GPU_MEMORY_ALLOCATED)})",
                    "peak": f"max({of(catalog.GPU_MEMORY_PEAK)})",
                    "reserved": f"max({of(catalog.GPU_MEMORY_RESERVED)})",
                },
                width=8,
            ),
            graph(
                "GPU allocator trouble",
                "A minute, over all ranks. Bad: any. Retries slow steps, and come before running out of memory.",
                "short",
                {
                    "retries": f"60 * sum({of.rate(catalog.GPU_ALLOCATOR_RETRIES)})",
                    "out of memory": f"60 * sum({of.rate(catalog.GPU_OUT_OF_MEMORY)})",
                },
                width=8,
            ),
        ],
        "GPUs, with nvidia-ml-py": [
            graph(
                "GPU utilisation",
                "The ten lowest. Waiting in a collective counts as busy. Bad: one that stays low.",
                "percentunit",
                {"rank {{rank}}": f"bottomk(10, min by (rank) ({of(catalog.GPU_UTILIZATION)}))"},
                width=8,
            ),
            graph(
                "GPU power",
                "Bad: low power at full utilisation, which means waiting.",
                "watt",
                {"rank {{rank}}": _worst_ranks(of(catalog.GPU_POWER))},
                width=8,
            ),
            graph(
                "GPU temperature",
                "Bad: one far above the others, which may be throttled.",
                "celsius",
                {"rank {{rank}}": _worst_ranks(of(catalog.GPU_TEMPERATURE))},
                width=8,
            ),
            table(
                "GPUs",
                "The uuid finds a GPU in DCGM and nvidia-smi. Bad: two ranks on one GPU.",
                ("rank", "device", "name", "uuid"),
                {
                    "Ranks on it": Column(
                        f"max by (rank, device, name, uuid) ({of(catalog.GPU_INFO)})"
                        f" * on (uuid) group_left () count by (uuid) ({of(catalog.GPU_INFO)})"
                    )
                },
            ),
        ],
        "GPUs, with DCGM's exporter": [
            graph(
                "Tensor cores active",
                "The ten lowest. Unlike utilisation, waiting does not count. Bad: one far below the others.",
                "percentunit",
                {"rank {{rank}}": f"bottomk(10, {_from_dcgm('DCGM_FI_PROF_PIPE_TENSOR_ACTIVE')})"},
                width=8,
            ),
            graph(
                "SM clock",
                "The ten lowest. Bad: one far below the others, which is throttled.",
                "hertz",
                {"rank {{rank}}": f"bottomk(10, 1e6 * {_from_dcgm('DCGM_FI_DEV_SM_CLOCK')})"},
                width=8,
            ),
            graph(
                "Last Xid error",
                "The driver's code for it. Bad: any but 0; 48, 79, 94 and 95 point to the hardware.",
                "none",
                {"rank {{rank}}": f"topk(10, {_from_dcgm('DCGM_FI_DEV_XID_ERRORS')})"},
                width=8,
            ),
        ],
        "The monitor": [
            graph(
                "Cost",
                "The monitor's time on all threads, as a share of one core. Bad: more than a few percent.",
                "percentunit",
                {"rank {{rank}}": _worst_ranks(of.rate(catalog.OVERHEAD))},
            ),
            graph(
                "Errors and dropped detail",
                "A minute, over all ranks. Training is not affected. Bad: any that go on.",
                "short",
                {
                    "errors": f"60 * sum({of.rate(catalog.ERRORS)})",
                    "steps with dropped detail": f"60 * sum({of.rate(catalog.DROPPED)})",
                },
            ),
            table(
                "Parts",
                "Those that give no figures, and why. Bad: the reason errors; the job's log has the first.",
                ("collector", "reason"),
                {"Ranks": Column(f"count by (collector, reason) ({of(catalog.COLLECTOR_UP)} == 0)")},
            ),
        ],
    },
)

"""Each engine on real ranks, with real Prometheus and Alertmanager. Ranks start once for many scenarios."""

import contextlib
import functools
import json
import re

import pytest

from tests.engines import deepspeed_ranks, megatron_ranks, torch_ranks
from tests.support import engines
from tests.support.ranks import end, start_ranks
from tests.support.stack import Stack
from tests.support.tools import missing, wait_for

MODULES = {"torch": torch_ranks, "deepspeed": deepspeed_ranks, "megatron": megatron_ranks}
# What CI has time for. The rest is for `make test-slow`.
QUICK = {
    ("torch", 2): """
        fsdp1_full_shard fsdp1_shard_grad_op_original fsdp1_no_shard fsdp1_nested_tied_accumulating fsdp1_partly_frozen
        fsdp1_original_watched_first fsdp1_fp16_by_itself fsdp1_of_another_torch fsdp1_on_a_device fsdp1_explodes
        pipeline_1f1b_watched_first pipeline_interleaved pipeline_zero_bubble_by_itself pipeline_with_the_same_names
        pipeline_alone pipeline_explodes partial_sums partial_sums_above_the_cap fsdp2 ddp_drift
        fsdp1_straggler fsdp2_straggler ddp_straggler""",
    ("deepspeed", 2): """
        zero1 zero1_fp16_watched_first zero1_bf16_summed_in_fp32 zero2_offload zero2_round_robin zero3
        zero2_straggler zero3_straggler zero3_fp16_by_itself of_another_version accelerate trainer""",
    ("megatron", 4): "watched_first fp16_by_itself distributed_optimizer its_schedule_by_itself straggler",
}


def scenarios(module, count, slow):
    names, quick = MODULES[module].SCENARIOS[count], QUICK.get((module, count), "").split()
    assert set(quick) <= names.keys()
    return [name for name in names if (name not in quick) == slow]


CASES = [
    pytest.param((module, count, slow), name, id=f"{module}-{count}-{name}", marks=[pytest.mark.slow] * slow)
    for module in MODULES
    for count in MODULES[module].SCENARIOS
    for slow in (False, True)
    for name in scenarios(module, count, slow)
]
pytestmark = [pytest.mark.extended, pytest.mark.timeout(900)]


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    @functools.cache
    def run(module, count, slow):
        """Gives each rank's results, and the pages of each run that explodes."""
        logs, names = tmp_path_factory.mktemp(module), scenarios(module, count, slow)
        ports = {
            name: [stack.take_port() for _ in range(count)] for name in names if name.endswith("explodes")
        }
        environ = {"PORTS": json.dumps(ports)} | ({} if module == "torch" else engines.ENVIRONMENT)
        arguments = ["-m", MODULES[module].__name__, *names]
        ranks = start_ranks(count, arguments, logs, lambda rank: environ | {"LOCAL_RANK": str(rank)})
        try:
            wait_for(lambda: (logs / "0.done").exists() or any(one.poll() is not None for one in ranks), 800)
            with contextlib.suppress(AssertionError):
                wait_for(lambda: all(map(stack.pages, ports)))
            (logs / "paged").touch()
            statuses = [one.wait(90) for one in ranks]
        finally:
            end(ranks)
        files = [logs / f"{rank}.json" for rank in range(count)]
        results = [json.loads(file.read_text()) if file.exists() else {} for file in files]
        ending = "" if statuses == [0] * count else f"{statuses}: {(logs / '0.log').read_text()[-2000:]}"
        return results, {name: stack.pages(name) for name in ports}, ending

    with contextlib.closing(Stack(tmp_path_factory.mktemp("stack"), "prometheus-3", ports=16)) as stack:
        yield run


@pytest.mark.parametrize(("which", "name"), CASES)
def test_scenario(launch, which, name):
    if which[0] != "torch" and not (engines.FOLDER / which[0]).exists():
        missing(f"{which[0]} is not installed; `make engines` does that")
    results, pages, ending = launch(*which)
    for rank, outcomes in enumerate(results):
        assert outcomes.get(name, "it never ran") is None, f"rank {rank}: {outcomes.get(name) or ending}"
    assert not ending
    if name in pages:
        critical = [one for one in pages[name] if one["labels"]["severity"] == "critical"]
        assert {one["labels"]["alertname"] for one in critical} == {"GradlensExplodingGradients"}
        assert all(re.search("in layer head[,.]", one["annotations"]["description"]) for one in critical)

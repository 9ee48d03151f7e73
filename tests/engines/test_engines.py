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
SLOW = re.compile(
    r"torch-4|_long|^megatron.*(drift|experts|numbers|alone|bare_and)|fsdp1_(drift|alone|no_shard$|shard_grad_op$)"
    r"|zero._(offload_fp16|bf16$|drift|alone)|zero[23]_bf16_summed|zero3_offloaded|deep_statistics|zero2_fp16"
)


def scenarios(module, count, slow):
    names = MODULES[module].SCENARIOS[count]
    return [name for name in names if bool(SLOW.search(f"{module}-{count}-{name}")) == slow]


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
        assert all("in layer head." in one["annotations"]["description"] for one in critical)

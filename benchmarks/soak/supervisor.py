"""Leads the trainers through rounds of trouble, and writes down what each holds afterwards."""

import contextlib
import math
import os
import time
from dataclasses import dataclass, field

import gradlens_otel as gl
from benchmarks.soak.trainer import Remote
from benchmarks.soak.troubles import EVIDENCE, hanging_clients
from tests.support.stack import Stack
from tests.support.tools import running, tool, wait_for
from tests.support.web import Receiver, answers, free_port

ROUND = (
    ("collector dies", "disk fills", "clock jumps ahead", "users' code raises"),
    ("write hangs", "clients hang", "clock jumps back"),
    ("worker fails",),
    (),
)
FINALE = (("write hangs",), ("worker fails for good",))  # these never end
STAGE_SECONDS = 2.0  # at least
LEAST_STEPS = 25  # in a stage, so that an incident can end in it
SHARDED_SHARE = 200  # the sharded job takes one step for so many of the lone one's


@dataclass
class Result:
    """One process's soak. `usage` has an entry for each round, and `last_usage` is from after the finale."""

    run: str
    rank: int
    steps: int = 0
    usage: list = field(default_factory=list)
    last_usage: dict = field(default_factory=dict)
    store_bytes: int = 0  # the most seen, for the whole run
    stored_step: int = 0
    step_before_finale: int = 0
    counted_steps: int = 0  # by Prometheus, before the finale
    scrapes: int = 0
    failed_scrapes: int = 0
    stalls: int = 0
    same_weights: bool = False
    close_seconds: float = 0.0
    exit_code: int | None = None


class Supervisor:
    def __init__(self, directory, steps, rounds, started):
        self._directory, self._rounds = directory, rounds
        stages = rounds * len(ROUND) + len(FINALE)
        self._stack = started.enter_context(contextlib.closing(Stack(directory, ports=3)))
        self._webhook = started.enter_context(contextlib.closing(Receiver()))
        self._collector = started.enter_context(contextlib.ExitStack())
        self._collector_address = f"127.0.0.1:{free_port()}"
        self._start_collector()
        environment = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://{self._collector_address}/opentelemetry",
            "OTEL_METRIC_EXPORT_INTERVAL": "1000",
            "OTEL_EXPORTER_OTLP_TIMEOUT": "1",
            "GLOO_SOCKET_IFNAME": "lo",
        }
        self.results = [Result("lone", 0), Result("sharded", 0), Result("sharded", 1)]
        self._ports = [self._stack.take_port() for _ in self.results]
        self._trainers, self._stage_steps, meeting = [], [], free_port()
        for result in self.results:
            size, share = (1, 1) if result.run == "lone" else (2, SHARDED_SHARE)
            remote = Remote(environment | {"LOCAL_RANK": "0"}, result.rank, size, meeting)
            self._trainers.append(started.enter_context(contextlib.closing(remote)))
            self._stage_steps.append(max(LEAST_STEPS, math.ceil(steps / share / stages)))
        self._stages = stages
        self._patience = 120 + self._stage_steps[0] / 100

    def run(self, say):
        for _ in range(self._stages):
            self._train(0)
        unwatched = self._call("weights")
        say("The unwatched runs are done.")
        for trainer, result, port, steps in zip(
            self._trainers, self.results, self._ports, self._stage_steps, strict=True
        ):
            places = {"directory": self._directory / "runs", "webhook": self._webhook.url, "port": port}
            trainer.ask("watch", run=result.run, linger=0, deep_every=min(steps // 2, 500), **places)
        self._answers()
        wait_for(lambda: all(self._values("gradlens_run_info")), what="the first scrapes")
        began = time.time()
        for _ in range(self._rounds):
            for troubles in ROUND:
                self._stage(troubles)
            for result, usage in zip(self.results, self._usage(), strict=True):
                result.usage.append(usage)
                say(f"{time.time() - began:.0f} s, {result.run} {result.rank}, step {result.steps}: {usage}")
        self._note_progress()
        for troubles in FINALE:
            self._stage(troubles, lasting=True)
        self._finish(unwatched, f"[{time.time() - began:.0f}s]")

    def _stage(self, troubles, lasting=False):
        signs = {query: self._values(query) for name in troubles for query in EVIDENCE.get(name, ())}
        with contextlib.ExitStack() as outside:
            if "collector dies" in troubles:
                self._collector.close()
                outside.callback(self._start_collector)
            if "clients hang" in troubles:
                outside.enter_context(hanging_clients(self._ports))
            self._call("begin_troubles", troubles)
            self._train(STAGE_SECONDS)
            for query, before in signs.items():
                wait_for(lambda: all(map(float.__gt__, self._values(query), before)), 60, query)  # noqa: B023
            if "write hangs" in troubles:
                wait_for(lambda: all(self._call("is_write_hung")), 60, "a write to hang")
            if not lasting:
                self._call("end_troubles")
        for result, steps in zip(self.results, self._stage_steps, strict=True):
            result.steps += steps

    def _note_progress(self):
        steps = [result.steps for result in self.results]
        with contextlib.suppress(AssertionError):  # the verdict names a count that is wrong
            wait_for(lambda: self._values("gradlens_steps_total") == steps, 10)
        counted, stalls = map(
            self._values, ("gradlens_steps_total", 'gradlens_incidents_total{kind="stall"}')
        )
        for result, count, stalled in zip(self.results, counted, stalls, strict=True):
            result.step_before_finale, result.counted_steps, result.stalls = result.steps, count, stalled
            with contextlib.suppress(AssertionError):
                wait_for(lambda result=result: self._stored_step(result) == result.steps, 10)
            result.stored_step = self._stored_step(result)

    def _finish(self, unwatched, window):
        scrapes, worked = (self._values(f"{kind}_over_time(up{window})") for kind in ("count", "sum"))
        usage, weights, closing = self._usage(), self._call("weights"), self._call("close")
        for trainer in self._trainers:
            trainer.dismiss()
        for place, (result, trainer) in enumerate(zip(self.results, self._trainers, strict=True)):
            result.scrapes, result.failed_scrapes = int(scrapes[place]), int(scrapes[place] - worked[place])
            result.last_usage, result.close_seconds = usage[place], closing[place]
            result.same_weights = weights[place] == unwatched[place]
            trainer.process.join(30)
            result.exit_code = trainer.process.exitcode

    def _usage(self):
        usage = self._call("usage")
        series = self._values("max_over_time(scrape_samples_scraped[3s])")
        return [one | {"series": int(count)} for one, count in zip(usage, series, strict=True)]

    def _stored_step(self, result):
        time.sleep(0.2)
        return int(gl.open_run(self._directory / "runs" / result.run, rank=result.rank).steps()["step"][-1])

    def _train(self, seconds):
        for trainer, steps in zip(self._trainers, self._stage_steps, strict=True):
            trainer.ask("train", steps, seconds)
        self._answers()

    def _call(self, name, *arguments):
        for trainer in self._trainers:
            trainer.ask(name, *arguments)
        return self._answers()

    def _answers(self):
        deadline = time.monotonic() + self._patience
        while not all(trainer.has_answer() for trainer in self._trainers):
            if time.monotonic() > deadline:
                raise TimeoutError(f"A trainer has hung: it gave no answer in {self._patience:.0f} s.")
            self._weigh_stores()
            time.sleep(0.05)
        return [trainer.answer() for trainer in self._trainers]

    def _weigh_stores(self):
        for result in self.results:
            with contextlib.suppress(FileNotFoundError):  # the journal comes and goes
                files = os.scandir(self._directory / "runs" / result.run)
                result.store_bytes = max(result.store_bytes, sum(file.stat().st_size for file in list(files)))

    def _values(self, query):
        """What Prometheus has for each process; 0 if it has nothing."""
        time.sleep(0.05)
        found = self._stack.query(f"sum by (instance) ({query})")
        values = {one["metric"]["instance"]: float(one["value"][1]) for one in found}
        return [values.get(f"127.0.0.1:{port}", 0.0) for port in self._ports]

    def _start_collector(self):
        command = [tool("victoria-metrics", "victoria-metrics"), f"-httpListenAddr={self._collector_address}"]
        command += [f"-storageDataPath={self._directory}/collector", "-memory.allowedBytes=200MB"]
        health = f"http://{self._collector_address}/health"
        self._collector.enter_context(
            running(command, self._directory / "collector.log", lambda: answers(health))
        )


def soak(directory, steps, rounds, say=print):
    """Gives a `Result` for each process. Raises if one hangs or gets an exception, or a trouble never shows."""
    with contextlib.ExitStack() as started:
        supervisor = Supervisor(directory, steps, rounds, started)
        supervisor.run(say)
        return supervisor.results

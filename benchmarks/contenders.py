"""The ways of watching a loop that the overhead benchmark compares."""

import contextlib
import time
import urllib.request

import torch

import gradlens_otel as gl

SCRAPE_SECONDS = 15


class Bare:
    against = "bare"

    def __init__(self, model):
        self.parameters = list(model.parameters())

    def after_backward(self):
        pass

    def log(self, loss):
        pass

    def idle(self):
        return contextlib.nullcontext()

    def end_turn(self):
        pass

    def reported_seconds(self):
        return 0.0

    def close(self):
        pass


class ItemLoop(Bare):
    def after_backward(self):
        self.norms = [parameter.grad.norm().item() for parameter in self.parameters]


class OneRead(Bare):
    def after_backward(self):
        self.norms = torch.stack(
            torch._foreach_norm([parameter.grad for parameter in self.parameters])
        ).numpy()


class Gradlens(Bare):
    def __init__(self, model):
        import gradlens

        self.monitor = gradlens.watch(model)

    def log(self, loss):
        self.monitor.log(loss.item())


class Ours(Bare):
    """The defaults, with a scrape for every 15 s of training. The scraping client's time is counted too."""

    def __init__(self, model):
        self.monitor = gl.watch(model, port=0, linger=0)
        self.log, self.close = self.monitor.log, self.monitor.close
        self._open = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
        self._open(f"{self.monitor.url}/metrics").read()
        self._scraped = time.process_time()

    def idle(self):
        return self.monitor.phase("idle")

    def end_turn(self):
        self.monitor.incidents()  # finishes the worker's part within the turn
        if time.process_time() - self._scraped >= SCRAPE_SECONDS:
            self._scraped = time.process_time()
            self._open(f"{self.monitor.url}/metrics").read()

    def reported_seconds(self):
        return self.monitor._session.health.seconds  # what gradlens_overhead_seconds_total shows


CONTENDERS = {
    "bare": Bare,
    "bare-again": Bare,
    "one-read": OneRead,
    "item-loop": ItemLoop,
    "gradlens": Gradlens,
    "ours": Ours,
}
USUAL_CONTENDERS = tuple(CONTENDERS)

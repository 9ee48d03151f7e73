"""The ways of watching a loop that the overhead benchmark compares."""

import collections
import contextlib
import threading
import time
import urllib.request

import numpy as np
import torch

import gradlens_otel as gl

SCRAPE_SECONDS = 15
MAX_NORM = 0.01  # so low that every step is clipped, which is our dearest case


class Bare:
    against = "bare"

    def __init__(self, model, optimizer):
        self.parameters = list(model.parameters())

    def after_backward(self, loss):
        pass

    def log(self, loss):
        pass

    def warmed_up(self):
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
    def after_backward(self, loss):
        self.norms = [parameter.grad.norm().item() for parameter in self.parameters]


class OneRead(Bare):
    def after_backward(self, loss):
        self.norms = torch.stack(
            torch._foreach_norm([parameter.grad for parameter in self.parameters])
        ).numpy()


class Floor(Bare):
    """The least that a monitor must do: find the end of backward, read, queue, and sum on another thread."""

    def __init__(self, model, optimizer):
        super().__init__(model, optimizer)
        self.steps = collections.deque()
        queue = torch.autograd.Variable._execution_engine.queue_callback
        self.parameters[-1].register_post_accumulate_grad_hook(lambda _: queue(self.read))
        threading.Thread(target=self.work, daemon=True).start()

    def read(self):
        self.norms = torch.stack(torch._foreach_norm([parameter.grad for parameter in self.parameters]))

    def log(self, loss):
        self.steps.append((loss.item(), self.norms.numpy()))

    def end_turn(self):
        if self.steps:
            norms = np.array([self.steps.popleft()[1] for _ in range(len(self.steps))], float)
            self.largest = np.sqrt(np.square(norms).sum(1)).max()

    def work(self):
        while True:
            time.sleep(0.25)
            with contextlib.suppress(IndexError):  # the turn ended meanwhile
                self.end_turn()


class Gradlens(Bare):
    def __init__(self, model, optimizer):
        import gradlens

        self.monitor = gradlens.watch(model)

    def log(self, loss):
        self.monitor.log(loss.item())


class Ours(Bare):
    """The defaults, with a scrape for every 15 s of training. The scraping client's time is counted too."""

    protect, gradients_every = None, None

    def __init__(self, model, optimizer):
        every = (
            {"gradients_every": self.gradients_every} if self.gradients_every else {}
        )  # an older checkout has none
        self.monitor = gl.watch(model, port=0, linger=0, protect=self.protect, **every)
        self.log, self.close = self.monitor.log, self.monitor.close
        self._open = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
        self._open(f"{self.monitor.url}/metrics").read()
        self._scraped = time.process_time()

    def warmed_up(self):
        self.monitor.rebaseline()  # or whole batches would read as a slowdown

    def idle(self):
        return self.monitor.phase("idle")

    def end_turn(self):
        self.monitor.incidents()  # finishes the worker's part within the turn
        if time.process_time() - self._scraped >= SCRAPE_SECONDS:
            self._scraped = time.process_time()
            self._open(f"{self.monitor.url}/metrics").read()

    def reported_seconds(self):
        return self.monitor._session.health.seconds  # what gradlens_overhead_seconds_total shows


class OursEveryTenth(Ours):
    gradients_every = 10


class OursSkips(Ours):
    against, protect = "ours", "skip"


class OursRollsBack(Ours):
    against, protect = "ours", "rollback"


class TorchClips(Bare):
    def after_backward(self, loss):
        torch.nn.utils.clip_grad_norm_(self.parameters, MAX_NORM)


class OursClips(Ours):
    against = "torch-clips"

    def after_backward(self, loss):
        self.monitor.clip_grad_norm_(MAX_NORM)


class Wandb(Bare):
    """Gradient histograms on every step. Its upload runs in another process, and is not counted."""

    def __init__(self, model, optimizer):
        import wandb

        self.run = wandb.init(mode="offline", settings=wandb.Settings(silent=True, x_disable_stats=True))
        self.run.watch(model, log="gradients", log_freq=1)
        self.close = self.run.finish

    def log(self, loss):
        self.run.log({"loss": loss.item()})


class Trainscope(Bare):
    def __init__(self, model, optimizer):
        import trainscope

        self.scope = trainscope.TrainScope(model, optimizer).attach()
        self.close = self.scope.detach

    def after_backward(self, loss):
        self.scope.step(loss.item())


CONTENDERS = {
    "bare": Bare,
    "bare-again": Bare,
    "one-read": OneRead,
    "floor": Floor,
    "item-loop": ItemLoop,
    "gradlens": Gradlens,
    "wandb": Wandb,
    "trainscope": Trainscope,
    "ours": Ours,
    "ours-every-10": OursEveryTenth,
    "ours-skips": OursSkips,
    "ours-rolls-back": OursRollsBack,
    "torch-clips": TorchClips,
    "ours-clips": OursClips,
}
USUAL_CONTENDERS = tuple(CONTENDERS)

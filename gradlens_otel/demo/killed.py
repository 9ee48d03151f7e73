"""A script with no word of the monitor, which saves checkpoints and is killed once, halfway."""

import argparse
import os
import signal
from pathlib import Path

import torch

from gradlens_otel.demo.training import Training


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("steps", type=int)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--resume")
    options = parser.parse_args()
    torch.set_num_threads(1)
    training, done = Training(), 0
    if options.resume:
        saved = torch.load(options.resume)
        training.model.load_state_dict(saved["model"])
        training.optimizer.load_state_dict(saved["optimizer"])
        done = saved["step"]
    for step in range(done + 1, options.steps + 1):
        loss = training.step(training.batch())
        if step % max(1, options.steps // 5) == 0:
            state = {"model": training.model.state_dict(), "optimizer": training.optimizer.state_dict()}
            torch.save(state | {"step": step}, options.folder / f"step-{step}.pt")
            print(f"Step {step:,}: the loss is {loss:.3f}, and a checkpoint is saved.", flush=True)
        if step == options.steps // 2 + 1 and not options.resume:
            print(f"Step {step:,}: the process is killed, as for lack of memory.", flush=True)
            os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    main()

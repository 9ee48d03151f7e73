"""The causes that can be named, each with what to try."""

from typing import NamedTuple


class Cause(NamedTuple):
    summary: str
    remedy: str


CAUSES = {
    "learning_rate": Cause(
        "The learning rate is too high.",
        "Check the scheduler, lower the learning rate or lengthen the warm-up, and clip gradients.",
    ),
    "gradients_not_cleared": Cause(
        "Gradients accumulate from step to step, because zero_grad() is not called.",
        "Call optimizer.zero_grad() after every optimizer step.",
    ),
    "bad_batch": Cause(
        "A bad batch: NaN, infinity or an outlier in the input data, the labels or the sample weights.",
        "Inspect or skip that step's batch, and validate the data. If it is clean, pass it to gl.diagnose().",
    ),
    "data_change": Cause(
        "The data changed: the loss leapt while the weights and the learning rate stayed as they were.",
        "Check the shard or the mix that began at that step. If it was planned, call monitor.rebaseline().",
    ),
    "other_rank": Cause(
        "The trouble came from another rank, through the gradient's reduction.",
        "Run `gradlens-otel explain` on the stored run, which compares the ranks' losses.",
    ),
    "corrupt_weights": Cause(
        "The weights were corrupted, and not by a bad gradient.",
        "Look for code that writes to the weights, a bad load, an optimizer epsilon of 0, or faulty memory.",
    ),
    "overflow": Cause(
        "Values overflow fp16.",
        "Train in bf16, or keep that layer in fp32; normalise or rescale what feeds it.",
    ),
    "unsafe_operation": Cause(
        "An operation gives NaN or infinity for finite input, as log, sqrt or a division does at zero.",
        "Run that step under gl.diagnose(), and add an epsilon or a clamp where it points.",
    ),
    "unstable_layer": Cause(
        "One layer's backward pass multiplies the gradient, while the loss is unchanged.",
        "Look there for a gradient hook, a custom backward, or a norm or division with a tiny denominator.",
    ),
    "dead_units": Cause(
        "Units are dead: their pre-activations are below zero for every input, so the ReLU passes nothing.",
        "Go back to before they died, or reinitialise that layer; lower the learning rate, or use GELU.",
    ),
    "fades_with_depth": Cause(
        "The gradient vanishes with depth: each layer shrinks it, as saturating sigmoid or tanh layers do.",
        "Add residual connections or normalisation, use ReLU or GELU, and check the initialisation.",
    ),
    "not_in_optimizer": Cause(
        "The layer gets a gradient but no update: it is missing from the optimizer.",
        "Add its parameters to the optimizer. If they are there, their rate is 0 or too small for their dtype.",
    ),
    "cut_graph": Cause(
        "The layer is not connected to the loss.",
        "Look for a detach(), a no_grad block or an unused branch. If it is meant, set requires_grad_(False).",
    ),
    "zero_gradient": Cause(
        "The layer is connected to the loss, but something multiplies its gradient by zero.",
        "Look for a mask, a gate or a loss weight of zero after it, and for inputs that are all zero.",
    ),
    "no_update": Cause(
        "The optimizer changes no weight at all.",
        "Check that optimizer.step() is called, after backward() and before zero_grad(); that the optimizer was "
        "made from this model's parameters; and that its learning rate is not zero.",
    ),
    "tiny_updates": Cause(
        "The updates are too small to change the weights.",
        "Raise the learning rate, or check that the schedule has not run out.",
    ),
    "repeated_data": Cause(
        "The task became easier at once: data repeats, or the labels leak into the input.",
        "Check the loader's position and shuffling, and the attention mask; compare with held-out data.",
    ),
    "data_loader": Cause(
        "The loop is waiting for the data loader.",
        "Check the loader's workers and the storage that they read; give the DataLoader a timeout.",
    ),
    "hung_phase": Cause(
        "A declared phase does not end.",
        "Look at the line that the incident names; for a checkpoint, check the file system.",
    ),
    "memory_leak": Cause(
        "A memory leak: something is kept from every step.",
        "Look for tensors kept in a list or summed without detach(), and for caches with no bound.",
    ),
    "weights_not_restored": Cause(
        "The run resumed without its weights, or from another checkpoint.",
        "Stop it before it overwrites good checkpoints, and check the path and load_state_dict()'s result.",
    ),
    "schedule_not_restored": Cause(
        "The run resumed without its learning-rate schedule.",
        "Save and load the scheduler's and the optimizer's state. If it was planned, call monitor.rebaseline().",
    ),
    "unknown": Cause(
        "The evidence does not decide.",
        "Look at the incident's recording on the monitor's page, and at its alert's section of docs/runbook.md.",
    ),
}
UNEXPLAINED_STALL = "Look at the line that the incident names. `py-spy dump --pid PID` shows every thread."

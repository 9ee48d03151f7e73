"""The causes that several detectors name, each with what to try, joined with each detector's own."""

from gradlens_otel.detectors.finding import Cause
from gradlens_otel.detectors.settings import DETECTORS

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
    "not_reproduced": Cause(
        "The same batch and weights were sound after the restart: faulty hardware, a race, or other random numbers.",
        "If the random state was restored, check that host and its GPU, and any custom kernels.",
    ),
    "data_change": Cause(
        "The data changed: the loss leapt while the weights and the learning rate stayed as they were.",
        "Check the shard or the mix that began at that step. If it was planned, call monitor.rebaseline().",
    ),
    "corrupt_weights": Cause(
        "The weights were corrupted, and not by a bad gradient.",
        "Look for code that writes to the weights, a bad load, an optimizer epsilon of 0, or faulty memory.",
    ),
    "unstable_layer": Cause(
        "One layer's backward pass multiplies the gradient, while the loss is unchanged.",
        "Look there for a gradient hook, a custom backward, or a norm or division with a tiny denominator.",
    ),
    "dead_units": Cause(
        "Units are dead: their pre-activations are below zero for every input, so the ReLU passes nothing.",
        "Go back to before they died, or reinitialise that layer; lower the learning rate, or use GELU.",
    ),
    "not_in_optimizer": Cause(
        "The layer gets a gradient but no update: it is missing from the optimizer.",
        "Add its parameters to the optimizer. If they are there, their rate is 0 or too small for their dtype.",
    ),
    "rounded_away": Cause(
        "The weights are kept in half precision, and each update is so small beside them that it is rounded away.",
        "Keep the weights in float32 and use autocast, or use an optimizer with Kahan sums or stochastic rounding.",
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
    "data_loader": Cause(
        "The loop is waiting for the data loader.",
        "Check the loader's workers and the storage that they read; give the DataLoader a timeout.",
    ),
    "unknown": Cause(
        "The evidence does not decide.",
        "Look at the incident's recording on the monitor's page, and at its alert's section of docs/runbook.md.",
    ),
} | {name: cause for detector in DETECTORS.values() for name, cause in detector.causes.items()}
UNEXPLAINED_STALL = "Look at the line that the incident names. `py-spy dump --pid PID` shows every thread."

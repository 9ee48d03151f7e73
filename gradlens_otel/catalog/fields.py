"""Every figure of the layers, declared once. The series, the store and the page loop over these."""

from dataclasses import dataclass
from typing import Literal

from gradlens_otel.catalog.metrics import Gauge


@dataclass(frozen=True, eq=False)
class Field(Gauge):
    """A figure of each layer. It is its own metric, and `series` names it in samples and in the store."""

    labels: tuple[str, ...] = ("layer",)
    series: str = ""
    joined: Literal["norm", "max", "min"] = "max"  # how a group of layers gets one value
    recorded: bool = False  # around an incident, as evidence
    rounds: int = 1  # of sampling, for which a value stands unless it is renewed
    steps: int = 0  # and at least this many steps, times `activations_every`


LAYER_GRADIENT_NORM = Field(
    "gradlens.layer.gradient.norm",
    "L2 norm of the layer's gradient in the last step.",
    series="gradient_norm",
    joined="norm",
    recorded=True,
)
LAYER_DEAD_UNITS = Field(
    "gradlens.layer.dead_units.ratio",
    "Share of the units feeding the layer that never fired over a window of at least 256 rows.",
    "1",
    series="dead_units",
    recorded=True,
    rounds=4,
    steps=1000,  # a round may bring a window one row
)
LAYER_SPARSITY = Field(
    "gradlens.layer.sparsity.ratio",
    "Share of exact zeros in the layer's input, sampled. About half is healthy after a ReLU.",
    "1",
    series="sparsity",
)
LAYER_ACTIVATION_RMS = Field(
    "gradlens.layer.activation.rms",
    "Root mean square of the layer's output, sampled.",
    series="activation_rms",
    recorded=True,
)
LAYER_ACTIVATION_MAX = Field(
    "gradlens.layer.activation.max",
    "Largest magnitude in the layer's output, sampled.",
    series="activation_max",
)
LAYER_SATURATION = Field(
    "gradlens.layer.saturation.ratio",
    "Share of a Tanh or Sigmoid module's outputs in the outer 1% of its range, sampled.",
    "1",
    series="saturation",
)
LAYER_WEIGHT_NORM = Field(
    "gradlens.layer.weight.norm",
    "L2 norm of the layer's parameters, sampled.",
    series="weight_norm",
    joined="norm",
    recorded=True,
)
LAYER_UPDATE_RATIO = Field(
    "gradlens.layer.update.ratio",
    "Norm of one step's change to the layer's parameters over their norm, estimated on fixed coordinates.",
    "1",
    series="update_ratio",
    recorded=True,
    rounds=2,  # it may be measured a step after the rest
)
LAYER_ATTENTION_LOGIT = Field(
    "gradlens.layer.attention.logit.max",
    "Largest attention logit in the layer, over a sample of the queries.",
    series="attention_logit_max",
    rounds=2,
    recorded=True,
)
LAYER_ATTENTION_ENTROPY = Field(
    "gradlens.layer.attention.entropy.ratio",
    "Mean entropy of the layer's attention, over that of even attention. 1 is uniform, and 0 is one key.",
    "1",
    series="attention_entropy",
    rounds=2,
    joined="min",
    recorded=True,
)
LAYER_EXPERT_LOAD = Field(
    "gradlens.layer.expert_load.max.ratio",
    "The busiest expert's share of the assignments of the layer's router, sampled.",
    "1",
    series="expert_load_max",
    rounds=2,
)
LAYER_EXPERT_CONCENTRATION = Field(
    "gradlens.layer.expert_concentration.ratio",
    "Where each token takes k experts: 0 if their load is even, and 1 if the same k get every token.",
    "1",
    series="expert_concentration",
    rounds=2,
    recorded=True,
)
LAYER_ADAM_RATIO = Field(
    "gradlens.layer.adam.gradient_to_moment",
    "RMS of the layer's gradient over the root of Adam's second moment, on fixed coordinates. About 1 is usual.",
    series="adam_gradient_to_moment",
    rounds=2,
    recorded=True,
)
LAYER_ADAM_EPSILON = Field(
    "gradlens.layer.adam.epsilon.ratio",
    "Share of the layer's coordinates with a gradient in which Adam's epsilon outweighs the second moment's root.",
    "1",
    series="adam_epsilon_share",
    rounds=2,
    recorded=True,
)

FIELDS = {value.series: value for value in list(globals().values()) if isinstance(value, Field)}

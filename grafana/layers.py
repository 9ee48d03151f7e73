"""One run's layers over time, in model order."""

from gradlens_otel import catalog
from gradlens_otel.catalog import Metric
from grafana.frame import Board
from grafana.panels import Panel, bars, graph, picture
from grafana.queries import this_run as of


def _by_layer(metric: Metric) -> str:
    return f"max by (layer) ({of(metric)})"


def _rows(metric: Metric) -> str:
    """Prometheus sorts series by their labels, so one label that begins with the position gives model order."""
    positions = f"topk by (layer) (1, {of.peak(catalog.LAYER_INFO)})"
    placed = f"max by (layer) ({of.peak(metric)}) * on (layer) group_left (position) {positions}"
    return f'max by (row) (label_join({placed}, "row", " ", "position", "layer"))'


def _magnitudes(title: str, description: str, metric: Metric) -> Panel:
    scale = "Colours are powers of ten; -20 stands for that or less."
    return picture(
        f"{title}, log10", f"{description} {scale}", "none", f"log10(clamp_min({_rows(metric)}, 1e-20))"
    )


def _shares(title: str, description: str, metric: Metric) -> Panel:
    return picture(title, description, "percentunit", _rows(metric), share=True)


def _worst(title: str, description: str, unit: str, metric: Metric, end: str = "topk") -> Panel:
    order = "sort_desc" if end == "topk" else "sort"
    return bars(title, description, unit, "layer", f"{order}({end}(8, {_by_layer(metric)}))")


def _lines(title: str, description: str, unit: str, metric: Metric, end: str = "topk") -> Panel:
    """The five layers that are furthest out at each moment."""
    return graph(title, description, unit, {"{{layer}}": f"{end}(5, {_by_layer(metric)})"}, width=8)


LAYERS = Board(
    "Layers",
    "One run's layers over time. The first layer is at the top; a deep model's layers are grouped.",
    {
        "Worst layers now": [
            _worst(
                "Largest gradients",
                "Bad: one layer far above all others.",
                "sci",
                catalog.LAYER_GRADIENT_NORM,
            ),
            _worst(
                "Smallest gradients",
                "Bad: a millionth of the largest, or zero.",
                "sci",
                catalog.LAYER_GRADIENT_NORM,
                "bottomk",
            ),
            _worst("Most dead units", "Bad: half or more.", "percentunit", catalog.LAYER_DEAD_UNITS),
            _worst(
                "Smallest updates",
                "One step's change over the weights' size. Bad: zero, which means that the layer is not learning.",
                "sci",
                catalog.LAYER_UPDATE_RATIO,
                "bottomk",
            ),
        ],
        "Gradients and weights": [
            _magnitudes(
                "Gradient norm",
                "Bad: a row that lights up before the others, or rows that darken towards the top.",
                catalog.LAYER_GRADIENT_NORM,
            ),
            _magnitudes(
                "Update over weight",
                "An estimate; about -3 is usual. Bad: above -1 after the warm-up, or a row that stays dark.",
                catalog.LAYER_UPDATE_RATIO,
            ),
            _magnitudes("Weight norm", "Bad: a row that keeps brightening.", catalog.LAYER_WEIGHT_NORM),
            _shares(
                "Dead units",
                "The share of the units feeding a layer that never fire. Bad: a jump, or half or more.",
                catalog.LAYER_DEAD_UNITS,
            ),
        ],
        "Activations": [
            _magnitudes(
                "Activation RMS",
                "Bad: a steady rise or fall with depth or time.",
                catalog.LAYER_ACTIVATION_RMS,
            ),
            _magnitudes(
                "Largest activation",
                "Bad: a row nearing 4.8, where fp16 overflows.",
                catalog.LAYER_ACTIVATION_MAX,
            ),
            _shares(
                "Zeros in the input",
                "About half is healthy after a ReLU. Bad: nearly all.",
                catalog.LAYER_SPARSITY,
            ),
            _shares(
                "Saturation",
                "Only for Tanh and Sigmoid modules. Bad: most outputs at the limits, where no gradient passes.",
                catalog.LAYER_SATURATION,
            ),
        ],
        "Attention, routers and Adam": [
            _lines(
                "Largest attention logit",
                "Bad: growth that goes on into the hundreds.",
                "short",
                catalog.LAYER_ATTENTION_LOGIT,
            ),
            _lines(
                "Attention entropy",
                "100% is even. Bad: a fall while the logits grow.",
                "percentunit",
                catalog.LAYER_ATTENTION_ENTROPY,
                "bottomk",
            ),
            _lines(
                "Expert concentration",
                "0 is an even load. Bad: over 75%, where the same experts get nearly all tokens.",
                "percentunit",
                catalog.LAYER_EXPERT_CONCENTRATION,
            ),
            _lines(
                "Busiest expert",
                "Its share of the assignments. Bad: 1 over the experts that a token takes.",
                "percentunit",
                catalog.LAYER_EXPERT_LOAD,
            ),
            _lines(
                "Gradient over Adam's moment",
                "About 1 is usual. Bad: over 2, where steps are too large.",
                "short",
                catalog.LAYER_ADAM_RATIO,
            ),
            _lines(
                "Swamped by epsilon",
                "Bad: most of a layer, which then learns slowly.",
                "percentunit",
                catalog.LAYER_ADAM_EPSILON,
            ),
        ],
    },
)

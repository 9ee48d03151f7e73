"""What the usual names of metrics say about them, and about the run that logs them."""

import re
from typing import NamedTuple

from gradlens_otel.catalog import Training
from gradlens_otel.history.held_out import HELD_OUT

_LOSSES = {"loss", "nll", "perplexity", "ppl"}
_COSTS = {*_LOSSES, "error", "err", "mse", "rmse", "mae", "wer", "cer", "fid", "cost", "bpb", "bpc", "bpd"}
_REWARDS = {"reward", "rewards", "rew", "return", "returns"}
_GAINS = {*_REWARDS, "accuracy", "acc", "f1", "auc", "auroc", "map", "iou", "miou", "dice", "bleu", "rouge"}
_GAINS |= {"score", "psnr", "ssim", "recall", "precision", "success", "win"}
_SPREADS = {"std", "var", "variance", "min", "max", "best", "len", "length", "count", "frac", "scale", "time"}
_PREFERENCES = {"chosen", "rejected", "margin", "margins", "accuracies"}  # DPO's rewards are supervised
_OF_POLICIES = {"actor", "advantage", "advantages", "clipfrac", "td", "qf", "qf1", "episodic"}
_OF_POLICIES |= {"rollout", "pg"}
_OF_RIVALS = {"discriminator", "disc", "dis", "critic", "adversarial", "gan", "errd", "wasserstein"}
_WEIGHTS = {"kl", "kld", "elbo", "beta", "anneal", "annealing"}


class Meaning(NamedTuple):
    training: Training | None  # the kind that logs such a metric
    annealed: bool  # it is a term of the loss whose weight is commonly raised over time
    held_out: bool
    sign: int  # 1 if more is better, -1 if less is, and 0 if the name does not say
    rank: tuple[int, int] | None  # as the objective, the lowest first


def meaning_of(name: str) -> Meaning:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", " ", name).lower()
    parts = re.findall(r"[a-z0-9]+", spaced)
    words, loss = set(parts), "loss" in parts or "losses" in parts
    held_out, plain = any(map(HELD_OUT.fullmatch, words)), not words & _SPREADS
    reward = bool(words & _REWARDS) and not loss and not words & _PREFERENCES
    training: Training | None = None
    if reward or words & _OF_POLICIES or (loss and words & {"policy", "q"}):
        training = "reinforcement"
    elif words & _OF_RIVALS or (loss and "d" in words):
        training = "adversarial"
    sign = -1 if words & _COSTS else 1 if words & _GAINS else 0
    rank = None
    if plain and held_out and words & _LOSSES and training is None and not words & _WEIGHTS:
        rank = (0 if loss else 1, len(parts))  # a total has the shortest name
    elif plain and reward:
        rank = (2 if words & {"ep", "episode", "episodic"} else 3, len(parts))
    return Meaning(training, bool(words & _WEIGHTS), held_out, sign, rank)

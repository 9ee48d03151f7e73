"""Counts how often the stored explanation names a planted fault's module, and its places in a shuffled dataset."""

import sys
import tempfile
from collections import Counter

import torch
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import gradlens_otel as gl
from benchmarks.causes.models import DEVELOPMENT, HELD_OUT
from benchmarks.causes.planted import PLANTED, Site

_ROWS, _AT, _AFTER = 8, 130, 12


def trial(planted, make_model, make_optimizer, seed):
    """Gives all explanations, the module that went wrong, and the culprits' places."""
    torch.manual_seed(seed)
    model, at = make_model(planted.site), _AT + seed % 7
    optimizer, x = make_optimizer(model.parameters()), torch.randn(_ROWS * (at + _AFTER), 6, 8)
    data, order = (x, x[..., :4].argmax(-1), x[..., 4] / 2), torch.randperm(len(x)).tolist()
    culprits = planted.data(data, order[_ROWS * (at - 1) : _ROWS * at]) if planted.data else []
    name, site = next((name, one) for name, one in model.named_modules() if isinstance(one, Site))
    first = next(name for name, _ in model.named_parameters() if "." in name).rpartition(".")[0]
    with tempfile.TemporaryDirectory() as folder:
        with gl.watch(model, serve=False, directory=folder) as monitor:
            for step, (x, labels, y) in enumerate(DataLoader(TensorDataset(*data), _ROWS, sampler=order), 1):
                site.margin = float(step != at)
                if planted.act and step == at:
                    planted.act(model, optimizer)
                out = model(x)
                loss = F.cross_entropy(out[..., :4].flatten(0, 1), labels.flatten())
                loss = loss + (out[..., 4] - y).square().mean()
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                monitor.log(loss)
        told = gl.open_run(monitor.directory).explain()
    return told, {"site": name, "first": first}.get(planted.module, planted.module), culprits


def scored(told, module, culprits):
    """For the module and the index: True, False, or None where there is none to name. Then the innocents blamed."""
    found = next((one for one in told if one.operation), None)
    blamed = [set(one.batch.indices or [None]) for one in told if one.batch and one.batch.rows]
    innocent = sum(not places <= set(culprits) for places in blamed)
    if not culprits:
        innocent += sum(one.cause == "bad_batch" for one in told)
    return (
        None if module == "" else found is not None and found.first_layer == module,
        set(culprits) in blamed if culprits else None,
        innocent,
    )


def table(options):
    """True if nine in ten are right, and no innocent batch is blamed."""
    print("| planted | module right | index right | innocent batches blamed |\n|---|---|---|---|")
    models, seeds = (DEVELOPMENT, 0) if options.development else (HELD_OUT, 100)
    total = Counter()
    for name in [name for name in PLANTED if name in (options.fault or PLANTED)]:
        counts = Counter()
        for model, makers in models.items():
            for seed in range(seeds, seeds + options.seeds):
                told, module, culprits = trial(PLANTED[name], *makers, seed)
                in_module, in_data, innocent = scored(told, module, culprits)
                counts.update({("module", in_module): 1, ("index", in_data): 1, "innocent": innocent})
                if options.verbose and (False in (in_module, in_data) or innocent):
                    print(name, model, seed, module, culprits, told, sep="\n", file=sys.stderr)
        total.update(counts)
        print(_row(name, counts), flush=True)
    print(_row("all", total))
    return not total["innocent"] and all(
        total[one, True] >= 9 * total[one, False] for one in ("module", "index")
    )


def _row(name, counts):
    pairs = [(counts[one, True], counts[one, True] + counts[one, False]) for one in ("module", "index")]
    shares = [f"{right} of {runs}" if runs else "" for right, runs in pairs]
    return f"| {name} | {' | '.join(shares)} | {counts['innocent']} |"

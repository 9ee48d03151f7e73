"""Forward MACs by this profiler, torchinfo and torch's counter: python -m benchmarks.counters"""

import resource
import time
import warnings

import torch
import transformers as hf
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import gradlens_otel as gl


def resnet50():
    return hf.ResNetForImageClassification(hf.ResNetConfig(num_labels=1000)), torch.randn(1, 3, 224, 224)


def vit_b16():
    return hf.ViTForImageClassification(hf.ViTConfig(num_labels=1000)), torch.randn(1, 3, 224, 224)


def gpt2():
    return hf.GPT2LMHeadModel(hf.GPT2Config()), torch.ones(1, 1024, dtype=torch.long)


def llama_7b():
    return hf.LlamaForCausalLM(hf.LlamaConfig()), torch.ones(1, 2048, dtype=torch.long)


def encoder():
    layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
    return nn.TransformerEncoder(layer, 2), torch.randn(4, 16, 32)


def lstm():
    return nn.LSTM(32, 64, bidirectional=True), torch.randn(16, 4, 32)


def transposed():
    return nn.ConvTranspose2d(16, 32, 4, 2, 1, groups=2), torch.randn(1, 16, 8, 8)


# Each model, with its published MACs or its formula.
EXPECTED = {
    resnet50: 4.09e9,
    vit_b16: 17.6e9,
    gpt2: 1024 * (12 * (12 * 768**2 + 2 * 1024 * 768) + 768 * 50257),
    encoder: 2 * (64 * (4 * 32**2 + 2 * 32 * 64) + 2 * 4 * 16**2 * 32),
    lstm: 2 * 64 * 4 * 64 * (32 + 64),
    transposed: 16 * 8 * 8 * 16 * 4 * 4,
}


def main():
    import torchinfo

    warnings.simplefilter("ignore")
    with torch.device("meta"):
        example = llama_7b()
    start = time.perf_counter()
    result = gl.profile(*example)
    seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(f"{result.parameters:,} parameters on meta: {seconds:.1f} s, {peak / 1e9:.2f} GB in the process\n")
    print("| model | parameters | expected MACs | gradlens-otel | torchinfo | FlopCounterMode |")
    print("|---|--:|--:|--:|--:|--:|")
    for make, expected in EXPECTED.items():
        model, x = make()
        ours = gl.profile(model.eval(), x)
        theirs = torchinfo.summary(model, input_data=x, verbose=0).total_mult_adds
        with FlopCounterMode(display=False) as counter:
            model(x)
        shares = (f"{macs / expected:.1%}" for macs in (ours.macs, theirs, counter.get_total_flops() / 2))
        print(f"| {make.__name__} | {ours.parameters:,} | {expected:,.0f} | {' | '.join(shares)} |")


if __name__ == "__main__":
    main()

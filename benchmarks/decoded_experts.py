"""KL divergence and lost sinks of a Granite MoE's export in MXFP4, with none of hyperquant's or Quark's code.

    python benchmarks/decoded_experts.py RUN/model PROSE.txt MATHS.txt --activations mxfp8

The export is decoded by the OCP specification, and both models run in transformers, in FP32. The first tokens of a text
are the starts of its words. With --vocabulary, every token is tried as a first token too.
"""

import argparse
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch.nn import functional
from transformers import AutoModelForCausalLM, AutoTokenizer

FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
GROUP = 32
TOKENS = 4096
FIRST_TOKENS = 500
# Granite 3.1 1B forms its sinks in the sixth block, and the state after the last block is not looked at.
BLOCKS_FOR_SINKS = 7


def decoded(stored, layer):
    """A layer's weights. A byte holds two codes, the first in its low half, and a scale is a power of two."""
    pairs = stored[f"{layer}.weight"].long()
    values = torch.cat([FP4, -FP4])[torch.stack([pairs & 15, pairs >> 4], dim=-1)]
    scales = 2.0 ** (stored[f"{layer}.weight_scale"].float() - 127)
    return (values.view(len(pairs), -1, GROUP) * scales[..., None]).flatten(1)


def in_mxfp4(values):
    """A group's scale doubles where its largest value would round up to 8."""
    groups = values.unflatten(-1, (-1, GROUP))
    scales = 2 ** (groups.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 3.5).log2().floor()
    nearest = FP4[torch.bucketize((groups / scales).abs(), (FP4[1:] + FP4[:-1]) / 2)]
    return (nearest * groups.sign() * scales).flatten(-2)


def in_mxfp8(values):
    """A group's scale is the least power of two that holds its largest value."""
    groups = values.unflatten(-1, (-1, GROUP))
    scales = 2 ** (groups.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 448).log2().ceil()
    return ((groups / scales).to(torch.float8_e4m3fn).float() * scales).flatten(-2)


def run_experts(experts, rounded, inputs, chosen, shares):
    """What a block's experts give, with the input of each of their layers rounded."""
    outputs = torch.zeros_like(inputs)
    inputs = rounded(inputs)
    for number in chosen.unique():
        tokens, ranks = torch.where(chosen == number)
        gate, up = functional.linear(inputs[tokens], experts.gate_up_proj[number]).chunk(2, dim=-1)
        output = functional.linear(rounded(functional.silu(gate) * up), experts.down_proj[number])
        outputs.index_add_(0, tokens, output * shares[tokens, ranks, None])
    return outputs


def become_the_export(model, folder, rounded):
    """Replaces every one of the model's weights with the export's."""
    stored = {}
    for file in folder.glob("*.safetensors"):
        stored |= load_file(file)
    for name, parameter in model.named_parameters():
        name = name.replace("router.weight", "router.layer.weight")
        module, _, kind = name.rpartition(".")
        if not module.endswith(".experts"):
            parameter.copy_(stored[name])
            continue
        layers = ["gate_proj", "up_proj"] if kind == "gate_up_proj" else ["down_proj"]
        for number, matrix in enumerate(parameter):
            matrix.copy_(torch.cat([decoded(stored, f"{module}.{number}.{layer}") for layer in layers]))
    for block in model.model.layers:
        experts = block.block_sparse_moe.experts
        experts.forward = partial(run_experts, experts, rounded)


def sink_sizes(model, first_tokens):
    """The largest state that each first token has in the first blocks."""
    model.config.num_hidden_layers = BLOCKS_FOR_SINKS
    sizes = []
    for batch in first_tokens.split(TOKENS):
        states = model.model(batch[:, None], output_hidden_states=True, use_cache=False).hidden_states[1:-1]
        sizes.append(torch.stack([state[:, 0].norm(dim=-1) for state in states]).amax(0))
    model.config.num_hidden_layers = len(model.model.layers)
    return torch.cat(sizes)


def measure(model, windows, first_tokens):
    """The log-probabilities in each window, and the size of each first token's sink."""
    return [model(window[None]).logits[0, :-1].log_softmax(-1) for window in windows], sink_sizes(model, first_tokens)


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("export", type=Path)
    parser.add_argument("texts", nargs="+", type=Path)
    parser.add_argument("--source", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--activations", choices=["mxfp4", "mxfp8"], required=True)
    parser.add_argument("--window", type=int, default=256, help="the tokens in each window")
    parser.add_argument("--vocabulary", action="store_true", help="also try every token as a first token")
    arguments = parser.parse_args()
    length = arguments.window

    tokenizer = AutoTokenizer.from_pretrained(arguments.source)
    model = AutoModelForCausalLM.from_pretrained(arguments.source, dtype=torch.float32, experts_implementation="eager")
    inputs = {}
    for path in arguments.texts:
        text = path.read_text(encoding="utf-8")
        ids = torch.tensor(tokenizer.encode(text))
        # The windows are spread over the whole text, and start wherever they fall.
        starts = torch.linspace(0, len(ids) - length, TOKENS // length).long()
        openers = dict.fromkeys(tokenizer.encode(word)[0] for word in text.split())
        inputs[path.name] = [ids[start : start + length] for start in starts], torch.tensor([*openers][:FIRST_TOKENS])

    of_source = {name: measure(model, *given) for name, given in inputs.items()}
    vocabulary = torch.arange(len(tokenizer))
    of_vocabulary = sink_sizes(model, vocabulary) if arguments.vocabulary else None
    become_the_export(model, arguments.export, {"mxfp4": in_mxfp4, "mxfp8": in_mxfp8}[arguments.activations])
    print("| Text | KL ± standard error | Worst window | Sinks lost |\n|---|---|---|---|")
    for name, given in inputs.items():
        (expected, sizes), (found, sizes_now) = of_source[name], measure(model, *given)
        kl = torch.stack([(p.exp() * (p - q)).sum(-1).mean() for p, q in zip(expected, found, strict=True)])
        mean = f"{kl.mean():.4f} ± {kl.std() / len(kl) ** 0.5:.4f}"
        print(f"| {name} | {mean} | {kl.max():.3f} | {(sizes_now < sizes / 2).sum()} of {len(sizes)} |")
    if arguments.vocabulary:
        lost = vocabulary[sink_sizes(model, vocabulary) < of_vocabulary / 2]
        print(f"\n{len(lost)} of {len(vocabulary)} tokens lose their sink:", tokenizer.batch_decode(lost[:20, None]))


if __name__ == "__main__":
    main()

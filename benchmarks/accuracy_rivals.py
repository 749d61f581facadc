"""A rival's most accurate model in one format, and its logits. accuracy.py runs this, in the rival's own venv.

FOLDER holds job.json. This adds model/, logits/TEXT-SAMPLE.pt and cpu_seconds.json.
"""

import argparse
import fnmatch
import json
import os
import sys
from pathlib import Path

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only
from transformers import AutoModelForCausalLM, AutoTokenizer

ROUTERS = ("router", "gate", "shared_expert_gate")
NATIVE_LINEAR = functional.linear


def cpu_seconds():
    """The CPU time so far of this process and of its finished children."""
    return sum(os.times()[:4])


def in_fp32(function):
    """hyperquant multiplies so on a CPU with no BF16 instructions, where torch's own fallback is far slower."""

    def widened(first, *args, **options):
        args, options = tree_map_only(torch.Tensor, _widen, (args, options))
        return function(first.float(), *args, **options).to(first.dtype)

    return widened


def _widen(tensor):
    return tensor.float() if tensor.is_floating_point() else tensor


def unquantized_layers(model, experts):
    """The names of the head and the routers, and of attention's layers if only the `experts` are quantized."""
    names = []
    for name, module in model.named_modules():
        is_attention = ".self_attn." in name and isinstance(module, torch.nn.Linear)
        if name == "lm_head" or set(name.split(".")) & set(ROUTERS) or (experts and is_attention):
            names.append(name)
    return names


def load_with_split_experts(folder):
    """Loads a model for llm-compressor, which quantizes only experts that have layers of their own."""
    from llmcompressor.utils.dev import load_context

    # transformers 5.16 imports all of these as it patches a model's classes, and they need torchvision.
    for name in fnmatch.filter(sys.modules, "transformers.models.*.image_processing_*_fast"):
        del sys.modules[name]
    with load_context():
        return AutoModelForCausalLM.from_pretrained(folder)


class LlmCompressor:
    """Smoothing, then a Hadamard transform for MXFP4, then GPTQ in activation order on searched scales.

    Its distillation, QAD, then trains each block's weights towards the unquantized block's output.
    """

    def __init__(self, scheme, experts, smoothing, hadamard, observer, distill):
        from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme, preset_name_to_scheme
        from llmcompressor import oneshot
        from llmcompressor.modifiers.gptq import GPTQModifier
        from llmcompressor.modifiers.qad import QADModifier
        from llmcompressor.modifiers.transform import AWQModifier, QuIPModifier, SmoothQuantModifier
        from llmcompressor.pipelines.cache import IntermediatesCache

        if not torch.accelerator.is_available():
            # Its AWQ pins memory for faster copies to a GPU, which fails where there is none.
            IntermediatesCache.pin_memory = lambda *_: None

        if scheme == "uint4_wo_32":
            weights = QuantizationArgs(num_bits=4, type="int", symmetric=False, strategy="group", group_size=32)
            layers = QuantizationScheme(targets=["Linear"], weights=weights)
        else:
            layers = preset_name_to_scheme(scheme.replace("_weight_only", "a16").upper(), ["Linear"])
        layers.weights.observer = observer
        ignore = ["lm_head", rf"re:.*\.({'|'.join(ROUTERS)})(\..*)?$"]
        if experts:
            ignore.append(r"re:.*\.self_attn\..*")

        self.oneshot = oneshot
        transforms = []
        if smoothing == "awq":
            transforms.append(AWQModifier(duo_scaling="both"))
        if smoothing == "smoothquant":
            transforms.append(SmoothQuantModifier(smoothing_strength=0.5))
        if hadamard:
            transforms.append(
                QuIPModifier(rotations=["v"], transform_type="hadamard", transform_block_size=32, ignore=ignore)
            )
        gptq = GPTQModifier(config_groups={"all": layers}, ignore=ignore, actorder="static")
        self.passes = [([*transforms, gptq], "independent")]
        if distill:
            # QAD must share GPTQ's pass, which smoothing must not. New scales would undo GPTQ's rounding.
            self.passes = [(transforms, "independent"), ([gptq, QADModifier(reobserve_weights=False)], "sequential")]

    def load(self, folder):
        return load_with_split_experts(folder)

    def quantize(self, model, tokenizer, windows):
        rows = [{"input_ids": window, "attention_mask": torch.ones_like(window)} for window in windows]
        dataset = torch.utils.data.DataLoader(rows)
        for recipe, pipeline in self.passes:
            if recipe:
                self.oneshot(model=model, processor=tokenizer, recipe=recipe, dataset=dataset, pipeline=pipeline)
        for module in model.modules():
            scheme = getattr(module, "quantization_scheme", None)
            # GPTQ has rounded these weights, and rounding them again for every sample takes longer than it did.
            if scheme and not scheme.input_activations and len(self.passes) == 1:
                module.quantization_enabled = False
        self.model = model
        return model

    def save(self, folder):
        self.model.save_pretrained(folder, save_compressed=True)


class AutoRound:
    """Rounding and clipping, learned block by block with signed gradients."""

    def __init__(self, scheme, experts, iters, alg_ext, neuqi, hadamard):
        import auto_round

        self.entry = auto_round.AutoRound
        self.experts = experts
        self.settings = {"scheme": scheme.upper(), "enable_neuqi": neuqi}
        self.format = "llm_compressor"
        if scheme == "uint4_wo_32":
            self.settings |= {"scheme": "W4A16", "group_size": 32, "sym": False}
            self.format = "auto_awq"  # Its own format fails to pack asymmetric 4-bit weights.
        if scheme == "mxfp4_weight_only":
            self.settings |= {"scheme": "MXFP4", "act_bits": 16}
            self.format = "auto_round"
        if hadamard:
            self.format = "auto_round"
        if iters is not None:
            self.settings["iters"] = iters
        if iters != 0:
            self.settings["enable_alg_ext"] = alg_ext
        if iters == 50:
            self.settings["lr"] = 5e-3  # As its README recommends.
        if hadamard:
            self.settings["rotation_config"] = {"hadamard_type": "hadamard", "backend": "transform", "block_size": 32}

    def load(self, folder):
        return AutoModelForCausalLM.from_pretrained(folder)

    def quantize(self, model, tokenizer, windows):
        batch_size = min(8, len(windows))
        batches = [{"input_ids": ids, "attention_mask": torch.ones_like(ids)} for ids in windows.split(batch_size)]
        self.tuner = self.entry(
            model,
            tokenizer,
            dataset=batches,
            nsamples=len(windows),
            seqlen=windows.shape[1],
            batch_size=batch_size,
            ignore_layers=",".join(unquantized_layers(model, self.experts)),
            device_map="cpu",
            low_cpu_mem_usage=False,
            enable_torch_compile=False,
            **self.settings,
        )
        return self.tuner.quantize()[0]

    def save(self, folder):
        self.tuner.save_quantized(str(folder), format=self.format)


class RoundingCheck(TorchFunctionMode):
    """Counts the weights that a forward pass multiplies with, and those among them that are not in the format."""

    def __init__(self, scheme):
        super().__init__()
        self.scheme = scheme
        self.rounded = 0
        self.wide = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        is_grouped = "grouped_mm" in getattr(function, "__name__", "")
        if function is NATIVE_LINEAR or is_grouped:
            # AutoRound multiplies all experts at once, with a row of each matrix for each input.
            inputs, weight = args[0], args[1].mT if is_grouped else args[1]
            if self.scheme == "uint4_wo_32":
                is_rounded = most_values(weight, 32) <= 16
            elif self.scheme == "mxfp4_weight_only":
                is_rounded = most_values(weight.abs(), 16) <= 8
            else:
                # FP4 has eight magnitudes, and a scale serves at least 16 values.
                is_rounded = most_values(weight.abs(), 16) <= 8 and most_values(inputs.abs(), 16) <= 8
            if is_rounded:
                self.rounded += 1
            elif weight.shape != (32, 32):  # A Hadamard matrix.
                self.wide += 1
        return function(*args, **(kwargs or {}))


def most_values(tensor, group_size):
    """The largest number of distinct values in any of the tensor's first groups."""
    groups = tensor.reshape(-1, group_size)[:1024].float().sort().values
    if len(groups) == 0:
        return 0
    return int((groups.diff() != 0).sum(1).max()) + 1


def require_rounding(model, scheme, experts, ids):
    """Exits if a layer besides the `unquantized_layers` runs on weights or activations that are not in the scheme."""
    allowed = 0
    for name in unquantized_layers(model, experts):
        allowed += hasattr(model.get_submodule(name), "weight")
    with RoundingCheck(scheme) as check:
        model(ids[None], use_cache=False)
    if check.wide > allowed or not check.rounded:
        sys.exit(f"{check.wide} layers do not run in {scheme}, and {check.rounded} do. Only {allowed} may stay wide.")


@torch.no_grad()
def write_logits(model, job, folder):
    """Runs the quantized model on each held-out sample, and saves one file for each."""
    folder.mkdir()
    model.eval()
    require_rounding(model, job["scheme"], job["options"]["experts"], torch.tensor(job["held_out"][0][0][:32]))
    for text, samples in enumerate(job["held_out"]):
        for index, sample in enumerate(samples):
            logits = model(torch.tensor([sample]), use_cache=False).logits[0]
            torch.save(logits, folder / f"{text}-{index}.pt")


def main(folder):
    """Does the job in this folder. The clock runs for loading, quantizing and saving."""
    job = json.loads((folder / "job.json").read_text())
    rival = {"llm-compressor": LlmCompressor, "autoround": AutoRound}[job["rival"]](job["scheme"], **job["options"])
    torch.manual_seed(0)
    if not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        functional.linear = in_fp32(functional.linear)
        functional.scaled_dot_product_attention = in_fp32(functional.scaled_dot_product_attention)

    started = cpu_seconds()
    model = rival.load(job["model"])
    tokenizer = AutoTokenizer.from_pretrained(job["model"])
    model = rival.quantize(model, tokenizer, torch.tensor(job["calibration"]))
    seconds = cpu_seconds() - started

    # Saving packs the weights in place, so the model has to run first.
    write_logits(model, job, folder / "logits")

    started = cpu_seconds()
    rival.save(folder / "model")
    seconds += cpu_seconds() - started
    (folder / "cpu_seconds.json").write_text(json.dumps(seconds))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    main(parser.parse_args().folder)

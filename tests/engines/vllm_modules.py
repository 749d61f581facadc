"""Runs inside vLLM's venv: builds vLLM's own model from an export, and says what became of each tensor."""

import pkgutil
import sys
import tempfile
from contextlib import suppress
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from unittest.mock import MagicMock

import torch
from origins import modules_after
from vllm import EngineArgs, ModelRegistry
from vllm.config import ModelConfig, set_current_vllm_config
from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
from vllm.model_executor.layers.quantization.compressed_tensors import compressed_tensors, compressed_tensors_moe
from vllm.model_executor.layers.quantization.quark import quark, quark_moe, schemes
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.models.utils import WeightsMapper
from vllm.platforms.cpu import CpuPlatform
from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.utils.torch_utils import set_default_torch_dtype


def do_without_kernels():
    """Replaces the choice of a kernel, and nothing else, so that layers can be built in schemes that a CPU lacks."""
    # vLLM imports each of these only once it has chosen it.
    for found in pkgutil.iter_modules(compressed_tensors_moe.__path__, f"{compressed_tensors_moe.__name__}."):
        if found.name.endswith(("w8a8_fp8", "w8a8_int8", "w8a8_mxfp8", "wna16", "w4a4_nvfp4", "w4a8_fp8")):
            import_module(found.name)
    # It would take INT4 with FP8 activations only on sm90.
    config = compressed_tensors.CompressedTensorsConfig
    config._is_fp8_w4a8_sm90 = staticmethod(config._is_fp8_w4a8)
    packages = (f"{schemes.__name__}.", f"{compressed_tensors.__package__}.")
    modules = [module for name, module in sys.modules.items() if name.startswith(packages)]
    for module in [quark_moe, *modules]:
        for name in vars(module):
            if name.startswith(("init_", "choose_")) and name.endswith("_kernel"):
                setattr(module, name, MagicMock(return_value=MagicMock(__name__="no kernel")))
            elif name == "select_mxfp4_moe_backend":
                setattr(module, name, lambda *_, **__: (quark_moe.Mxfp4MoeBackend.EMULATION, None))
            elif name.startswith("select_") and name.endswith("_backend"):
                setattr(module, name, lambda *_, **__: (MagicMock(), MagicMock()))


def do_without_a_gpu():
    """Lets a CPU build sparse attention, and experts that have no gate. Neither would run."""
    backend_for = CpuPlatform.get_attn_backend_cls

    def dense_backend_for(backend, attn_selector_config, **more):
        path = backend_for(backend, attn_selector_config._replace(use_sparse=False), **more)
        if attn_selector_config.use_sparse:
            resolve_obj_by_qualname(path).get_impl_cls = lambda: lambda *_, **__: MagicMock(dcp_world_size=1)
        return path

    finish = FusedMoEConfig.__post_init__

    def finish_without_a_gate(config):
        # That is its last check.
        with suppress(NotImplementedError):
            finish(config)

    CpuPlatform.get_attn_backend_cls = staticmethod(dense_backend_for)
    FusedMoEConfig.__post_init__ = finish_without_a_gate
    unquantized_fused_moe_method.select_unquantized_moe_backend = lambda *_, **__: (MagicMock(), MagicMock())
    torch.cuda.Event = MagicMock


def take_the_classes_for_rocm():
    """Some families have a class for each platform. That for a CPU is NVIDIA's, or has no draft head."""
    torch.cuda.get_device_properties = lambda *_: MagicMock(gcnArchName="gfx950")
    for architecture, module in {
        "DeepSeekV4MTPModel": "deepseek_v4.amd.mtp:DeepSeekV4MTP",
        "KimiLinearForCausalLM": "kimi_k3.amd.linear:KimiLinearForCausalLM",
        "KimiK3ForConditionalGeneration": "kimi_k3.amd.model:KimiK3ForConditionalGeneration",
        "MiniMaxM3SparseForCausalLM": "minimax_m3.amd.model:MiniMaxM3SparseForCausalLM",
        "MiniMaxM3SparseForConditionalGeneration": "minimax_m3.amd.model:MiniMaxM3SparseForConditionalGeneration",
    }.items():
        ModelRegistry.register_model(architecture, f"vllm.models.{module}")


def rotate_heads_in_torch():
    """The CPU's rotary kernel is wrong where heads have an axis of their own. vLLM's PyTorch version takes those."""
    with_kernel = RotaryEmbedding.forward_cpu

    def forward_cpu(embedding, positions, query, key=None):
        if query.dim() == 3:
            return embedding.forward_native(positions, query, key)
        return with_kernel(embedding, positions, query, key)

    RotaryEmbedding.forward_cpu = forward_cpu


def rename_before_fusing():
    """vLLM 0.32 fuses k_proj into qkv_proj before it renames k_proj.output_scale, and dies. 0.35 renames first."""
    map_name = WeightsMapper._map_name_with_shard

    def in_two_steps(mapper, name):
        renamed = map_name(replace(mapper, orig_to_new_stacked={}), name)
        return renamed and map_name(WeightsMapper(orig_to_new_stacked=mapper.orig_to_new_stacked), renamed[0])

    WeightsMapper._map_name_with_shard = in_two_steps


def note_choices():
    """Leaves on each quantized module the entry of `quantization_config` that vLLM chose for it."""
    choose = quark.QuarkConfig.get_quant_method

    def choose_and_note(config, layer, prefix):
        method = choose(config, layer, prefix)
        if isinstance(method, quark.QuarkLinearMethod | quark_moe.QuarkMoEMethod):
            layer.chosen_entry = config._find_matched_config(prefix, type(layer))
        return method

    look_up = compressed_tensors.CompressedTensorsConfig.get_scheme_dict

    def look_up_and_note(config, layer, layer_name=None):
        entry = look_up(config, layer, layer_name)
        if entry:
            layer.chosen_entry = {"targets": [], "format": entry["format"]}
            for key in ("weights", "input_activations"):
                layer.chosen_entry[key] = entry[key] and entry[key].model_dump(mode="json")
        return entry

    quark.QuarkConfig.get_quant_method = choose_and_note
    compressed_tensors.CompressedTensorsConfig.get_scheme_dict = look_up_and_note


def describe(folder, with_draft=False):
    """For each module with parameters: the config's entry that vLLM chose, and the tensors in each parameter."""
    # Or it would ask the model's processor, which a tiny model lacks, whether to build the tower.
    ModelConfig._supports_multimodal_inputs = lambda config: config.is_multimodal_model
    draft = {"method": "mtp", "num_speculative_tokens": 1} if with_draft else None
    settings = {"enforce_eager": True, "max_model_len": 256, "skip_tokenizer_init": True, "speculative_config": draft}
    # The tiny Kimi K3 has no tower.
    settings["language_model_only"] = "vision_config" not in Path(folder, "config.json").read_text()
    config = EngineArgs(folder, enable_prefix_caching=False, **settings).create_engine_config()
    with set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype):
        if not torch.distributed.is_initialized():
            init_distributed_environment(1, 0, f"file://{tempfile.mkdtemp()}/store", 0, "gloo")
            ensure_model_parallel_initialized(1, 1)
        modules = _load(config, config.model_config, "")
        if with_draft:
            modules |= _load(config, config.speculative_config.draft_model_config, "draft")
    return modules


def _keep_quarks_scale_names(renamings):
    """DeepSeek V4's class for a CPU gives them block FP8's name. Its classes for GPUs do not."""
    for pattern in list(renamings):
        if pattern.search("wo_b.weight_scale"):
            del renamings[pattern]


def _load(config, model_config, title):
    model = initialize_model(config, model_config=model_config)
    if model_config.hf_config.model_type == "deepseek_v4":
        _keep_quarks_scale_names(model.hf_to_vllm_mapper.orig_to_new_regex)
    weights = DefaultModelLoader(config.load_config).get_all_weights(model_config, model)
    return modules_after(model.load_weights, model, weights, title)

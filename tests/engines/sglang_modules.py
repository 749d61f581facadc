"""Runs inside SGLang's venv: builds SGLang's own model from an export, and says what became of each tensor."""

import tempfile
import traceback

import torch
from origins import modules_after
from sglang.srt.configs.device_config import DeviceConfig
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.configs.model_execution import ModelRole, model_role_scope, resolve_model_execution_configs
from sglang.srt.distributed import bootstrap
from sglang.srt.layers.moe import initialize_moe_config
from sglang.srt.layers.quantization.compressed_tensors import compressed_tensors
from sglang.srt.layers.quantization.fp4_utils import initialize_fp4_gemm_config
from sglang.srt.layers.quantization.fp8_utils import initialize_fp8_gemm_config
from sglang.srt.layers.quantization.quark import quark
from sglang.srt.layers.quantization.unquant import UnquantizedLinearMethod
from sglang.srt.model_loader.loader import DefaultModelLoader
from sglang.srt.model_loader.utils import set_default_torch_dtype
from sglang.srt.models import llava, registry
from sglang.srt.runtime_context import SpawnRanks, install_model_execution_configs, publish
from sglang.srt.server_args import ServerArgs
from transformers import AutoModel, AutoModelForCausalLM


def import_every_model():
    """SGLang passes over a class that it cannot import, and would then seem to have none for that family."""
    registry.import_model_classes("sglang.srt.models", strict=True)
    # LLaVA's class has transformers import all of its own, which would take seconds in each request.
    for auto_class in (AutoModel, AutoModelForCausalLM):
        llava.LlavaForConditionalGeneration._config_cls_name_to_arch_name_mapping(None, auto_class)


def note_choices():
    """Leaves on each quantized module the entry of `quantization_config` that SGLang chose for it."""
    choose = quark.QuarkConfig.get_quant_method

    def choose_and_note(config, layer, prefix):
        method = choose(config, layer, prefix)
        if method and not isinstance(method, UnquantizedLinearMethod | quark.QuarkKVCacheMethod):
            layer.chosen_entry = config._find_matched_config(prefix, layer)
        return method

    look_up = compressed_tensors.CompressedTensorsConfig.get_scheme_dict

    def look_up_and_note(config, layer, *args, **kwargs):
        entry = look_up(config, layer, *args, **kwargs)
        if entry:
            layer.chosen_entry = {"targets": [], "format": entry.get("format") or config.quant_format}
            for key in ("weights", "input_activations"):
                layer.chosen_entry[key] = entry.get(key) and entry[key].model_dump(mode="json")
        return entry

    quark.QuarkConfig.get_quant_method = choose_and_note
    compressed_tensors.CompressedTensorsConfig.get_scheme_dict = look_up_and_note


def describe(folder, with_draft=False, with_kv_cache=False, values_of=()):
    """The model's class, and for each module the config's entry that SGLang chose and the tensors in each parameter.

    The parameters in `values_of` are given with their values. If SGLang raises, the answer has the error, and the
    tensor that its loader had been given last.
    """
    settings = {"context_length": 256, "skip_tokenizer_init": True, "enable_multimodal": True}
    settings["disable_radix_cache"] = True
    if with_kv_cache:
        settings["kv_cache_dtype"] = "fp8_e4m3"
    if with_draft:
        settings["speculative_algorithm"] = "EAGLE"
        settings |= {"speculative_num_steps": 1, "speculative_eagle_topk": 1, "speculative_num_draft_tokens": 2}
    answer = {"modules": {}}
    try:
        for role, config in _start(ServerArgs(model_path=folder, **settings)).items():
            with model_role_scope(role):
                model = _load(config, "draft" if role is ModelRole.DRAFT else "", answer)
        answer["values"] = {name: model.get_parameter(name).float().tolist() for name in values_of}
    except Exception:
        answer["error"] = traceback.format_exc()
    return answer


def _start(arguments):
    """Does what SGLang's scheduler does before it loads a model, and gives the config of each model to load."""
    publish(arguments, role="scheduler", ranks=SpawnRanks(world_rank=0, gpu_id=0))
    configs = {ModelRole.TARGET: ModelConfig.from_server_args(arguments)}
    if arguments.speculative_algorithm:
        configs[ModelRole.DRAFT] = ModelConfig.from_server_args(arguments, is_draft_model=True)
    store = f"file://{tempfile.mkdtemp()}/store"
    bootstrap._init_parallel_groups(backend="gloo", dist_init_method=store, server_args=arguments, gpu_id=0)
    bootstrap.init_layer_runtime(model_config=configs[ModelRole.TARGET])
    initialize_moe_config()
    initialize_fp8_gemm_config()
    initialize_fp4_gemm_config()
    install_model_execution_configs(resolve_model_execution_configs(configs))
    return configs


def _load(config, title, answer):
    loader = DefaultModelLoader(LoadConfig(model_loader_extra_config={"enable_multithread_load": False}))
    model = loader.construct_model(model_config=config, device_config=DeviceConfig("cpu"))
    answer.setdefault("class", type(model).__name__)

    def weights():
        for answer["last_tensor"], tensor in loader._get_all_weights(config, model):
            yield answer["last_tensor"], tensor
        del answer["last_tensor"]

    def load(followed):
        with set_default_torch_dtype(config.dtype):
            loader.load_weights_only(model, followed, torch.device("cpu"))

    answer["modules"] |= modules_after(load, model, weights(), title)
    return model

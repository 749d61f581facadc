"""LoRA adapters that peft itself saves, with random values in place of trained ones, and peft's own merge of them."""

import warnings
from copy import deepcopy

import peft
import torch
import transformers
from helpers import edit_json
from safetensors.torch import load_file, save_file

from hyperquant.model.locate import open_model
from hyperquant.runtime.devices import choose_devices
from hyperquant.runtime.loading import load_whole, model_class
from hyperquant.runtime.reader import TORCH_DTYPES, read_tensors

WEIGHTS = "adapter_model.safetensors"


def load_base(base, vocabulary=None):
    config = transformers.AutoConfig.from_pretrained(base)
    model = model_class(config).from_pretrained(base, dtype="auto")
    if vocabulary:
        model.resize_token_embeddings(vocabulary, mean_resizing=False)
    return model


def save_adapter(folder, base, seed=0, vocabulary=None, saving=None, **options):
    """`options` go to peft's LoraConfig, and `saving` to its save_pretrained. `vocabulary` resizes the embedding."""
    torch.manual_seed(seed)
    options = {"r": 4, "lora_alpha": 7, "target_modules": ["q_proj", "v_proj", "down_proj"]} | options
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        model = peft.get_peft_model(load_base(base, vocabulary), peft.LoraConfig(**deepcopy(options)))
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += 0.05 * torch.randn_like(parameter)
        model.save_pretrained(folder, **(saving or {}))
    return folder


def merged_by_peft(adapter, base, vocabulary=None):
    with warnings.catch_warnings(action="ignore"):
        return peft.PeftModel.from_pretrained(load_base(base, vocabulary), adapter).merge_and_unload()


def require_pefts_merge(adapter, base, vocabulary=None):
    """Asserts that transformers loads from our merge the very bytes of peft's, and that they are not the base's."""
    source = open_model(str(adapter))
    ours = load_whole(source, choose_devices("cpu"), trust=False)
    theirs = merged_by_peft(adapter, base, vocabulary)
    assert source.merge.changes
    assert ours.config.get_text_config().vocab_size == theirs.config.get_text_config().vocab_size
    assert ours.config.tie_word_embeddings == theirs.config.tie_word_embeddings
    different = differing(_as_stored(ours, source), _as_stored(theirs, source))
    assert not different, different


def _as_stored(model, source):
    """transformers widens a few tensors as it loads them, such as Hunyuan's router. We keep the stored type."""
    return {name: value.to(TORCH_DTYPES[source.dtype]) for name, value in model.state_dict().items()}


def differing(ours, theirs):
    assert ours.keys() == theirs.keys()
    return [name for name in ours if ours[name].dtype != theirs[name].dtype or not ours[name].equal(theirs[name])]


def set_options(adapter, **options):
    edit_json(adapter / "adapter_config.json", lambda config: config.update(options))


def edit_adapter(adapter, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(adapter / WEIGHTS).items()}
    change(tensors)
    save_file(tensors, adapter / WEIGHTS)


def all_of(source):
    return read_tensors(source, source.tensors)

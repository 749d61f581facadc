"""Runs inside vLLM's venv. Each line of input is a JSON request, answered by a forked child."""

import no_torchvision  # noqa: F401
import torch
import vllm_modules
from forking_server import serve
from vllm import LLM, SamplingParams
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.models import registry


def start(folder, tp=1, **settings):
    return LLM(
        folder,
        tensor_parallel_size=tp,
        enforce_eager=True,
        max_model_len=256,
        kv_cache_memory_bytes=200_000_000,
        gpu_memory_utilization=0.1,
        enable_prefix_caching=False,
        language_model_only=True,
        **settings,
    )


def predict(folder, tokens, reply, tp=1, rotary_in_torch=True):
    """The log-probability of each token of the prompt, and a greedy continuation."""
    if rotary_in_torch:
        vllm_modules.rotate_heads_in_torch()
    settings = SamplingParams(temperature=0, max_tokens=12, prompt_logprobs=0)
    [output] = start(folder, tp).generate({"prompt_token_ids": tokens}, settings)
    logprobs = [found[token].logprob for token, found in zip(tokens[1:], output.prompt_logprobs[1:], strict=True)]
    reply({"logprobs": logprobs, "text": output.outputs[0].text})


def count_cache(folder, reply, **settings):
    """vLLM's own count of the tokens that its cache holds, with the bytes and the context that it was given."""
    config = start(folder, **settings).llm_engine.vllm_config
    cache = config.cache_config
    reply({"tokens": cache.kv_cache_size_tokens, "bytes": cache.kv_cache_memory_bytes, "context": 256})


def load(folder, reply):
    """For schemes with no CPU kernel: vLLM builds its layers and loads the weights, and we stop there.

    Only the choice of a kernel is replaced. A name that the loader does not take raises, as on a GPU.
    """
    vllm_modules.do_without_kernels()

    def load_and_stop(loader, model, config):
        for parameter in model.parameters():
            parameter.data.reshape(-1).view(torch.uint8).zero_()
        model.load_weights(loader.get_all_weights(config, model))
        sums = {name: int(p.data.reshape(-1).view(torch.uint8).sum()) for name, p in model.named_parameters()}
        reply({"byte_sums": sums})

    DefaultModelLoader.load_weights = load_and_stop
    start(folder)


def modules(folder, with_draft, reply):
    """Which entry of the config vLLM chooses for each module, and which tensors it puts into each parameter."""
    vllm_modules.do_without_kernels()
    vllm_modules.do_without_a_gpu()
    vllm_modules.rename_before_fusing()
    vllm_modules.take_the_classes_for_rocm()
    vllm_modules.note_choices()
    reply({"modules": vllm_modules.describe(folder, with_draft)})


if __name__ == "__main__":
    # Importing these takes longer than loading a tiny model, so it is done once.
    import vllm.v1.worker.cpu_worker  # noqa: F401

    # vLLM would start another Python to inspect each model's class, and each request has a process of its own.
    registry._run_in_subprocess = lambda inspect: inspect()

    serve({"predict": predict, "count_cache": count_cache, "load": load, "modules": modules})

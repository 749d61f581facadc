"""The command that serves an export."""

from hyperquant.config.compose import request_from
from hyperquant.serve.command import serve_command


def test_the_serve_command_has_the_gpus_rocm_settings():
    commands = [
        serve_command(request_from(["recipe=fp8", f"gpu={g}", "engine=sglang"]), "M") for g in ("mi300x", "h100")
    ]
    assert commands == [
        f"{setting}sglang serve --model-path M --kv-cache-dtype fp8_e4m3" for setting in ("SGLANG_USE_AITER=1 ", "")
    ]


def test_only_the_export_is_served_with_the_recipes_kv_cache():
    request = request_from(["recipe=fp8", "gpu=h100", "tp=2", "context=128", "trust_remote_code=true"])
    others = "--tensor-parallel-size 2 --max-model-len 128 --trust-remote-code"
    assert serve_command(request, "M") == f"vllm serve M --kv-cache-dtype fp8 {others}"
    assert serve_command(request, "M", quantized=False) == f"vllm serve M {others}"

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

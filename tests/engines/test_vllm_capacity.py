"""The plan's arithmetic for the KV cache, against vLLM's own count."""

import pytest
from tiny_families import save_family

from hyperquant.model.anatomy import anatomy_of
from hyperquant.model.folder import read_folder
from hyperquant.model.from_config import from_config
from hyperquant.planning.fit import kv_cache_of

pytestmark = [pytest.mark.engines, pytest.mark.guard]
RELEASED_LATENT = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}


@pytest.mark.parametrize(
    ("family", "changes", "tp"),
    [
        ("llama", {}, 1),
        ("phi3", {}, 1),
        ("deepseek_v2", RELEASED_LATENT, 1),
        ("llama", {}, 2),
        ("deepseek_v2", RELEASED_LATENT, 2),
    ],
)
def test_the_cache_holds_as_many_tokens_as_vllm_counts(family, changes, tp, vllm, tmp_path):
    folder = save_family(tmp_path / "model", family, **changes)
    counted = vllm("count_cache", folder, tp=tp)
    assert "error" not in counted, counted["error"]
    source = from_config(family, read_folder(folder).config)
    sequence = kv_cache_of(source, anatomy_of(source), tp, in_fp8=False).bytes_at(counted["context"])
    # vLLM hands out whole pages.
    assert counted["tokens"] == pytest.approx(counted["bytes"] / sequence * counted["context"], rel=0.002)

"""A model that is worked out from its config has the layers that transformers saves for it."""

import json
import re
from collections import Counter
from functools import partial

import pytest
import releases
from helpers import edit_json
from tiny_families import FAMILIES, VARIANTS, save_family

from hyperquant.core.errors import RequestError
from hyperquant.model.anatomy import anatomy_of
from hyperquant.model.expansion import expanded
from hyperquant.model.folder import read_folder
from hyperquant.model.from_config import from_config
from hyperquant.model.names import of_any_model

pytestmark = pytest.mark.slow


def layers_of(model):
    """How many layers of each kind and shape each block has, without the few small ones that no config implies."""
    counts = Counter()
    for layer in anatomy_of(model).layers:
        is_latent_moe = layer.role == "mlp" and layer.projection in ("input", "output")
        is_small = layer.projection in ("other", "a", "shared_router") or is_latent_moe
        if layer.role not in ("other", "mtp") and not is_small:
            counts[layer.block, layer.role, layer.projection, layer.rows, layer.columns] += layer.copies
    return counts


@pytest.mark.parametrize("name", [*FAMILIES, *VARIANTS])
def test_each_family_gets_its_layers_or_is_refused(name, tmp_path):
    family, changes = VARIANTS.get(name, (name, {}))
    saved = read_folder(save_family(tmp_path, family, **changes))
    if saved.setting("model_type") in of_any_model("not_from_a_config"):
        with pytest.raises(RequestError, match="cannot be told from its config"):
            from_config(name, saved.config)
    else:
        assert layers_of(from_config(name, saved.config)) == layers_of(saved)


def list_as_ignored(plain, model, config):
    if not anatomy_of(model).draft:
        config.get("text_config", config).pop("num_nextn_predict_layers", None)  # It is transformers' default.
    declared = config.get("text_config", config).get("quantization_config") or config.get("quantization")
    if declared:
        declared["ignore"] = [
            layer.name for layer in anatomy_of(expanded(model)).layers if re.search(plain, layer.name)
        ]


@pytest.mark.parametrize("name", releases.RELEASES)
def test_a_releases_config_gives_the_plan_that_its_weights_give(name, plan, tmp_path):
    folder = releases.save(tmp_path, name)
    if plain := releases.RELEASES[name].plain:
        # A real release lists what it leaves unquantized, and the tiny one does not.
        for file in folder.glob("*config.json"):
            edit_json(file, partial(list_as_ignored, plain, read_folder(folder)))
    (tmp_path / "alone").mkdir()
    for file in folder.glob("*config.json"):
        (tmp_path / "alone" / file.name).write_bytes(file.read_bytes())
    whole, alone = (plan("gpu=mi355x", f"model={it}")["options"][0] for it in (folder, tmp_path / "alone"))
    assert alone["support"] == whole["support"]
    # A tiny model's tower, norms and second copy of the embedding are no small share of it.
    assert alone["bits_per_weight"] == pytest.approx(whole["bits_per_weight"], rel=0.15)
    assert alone["sequences"] == pytest.approx(whole["sequences"], rel=0.001)


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"intermediate_size": None}, "intermediate_size"),
        ({"intermediate_size": "wide"}, "intermediate_size"),
        ({"intermediate_size": -4}, "intermediate_size"),
        ({"model_type": "unheard_of"}, "cannot be told from its config"),
        ({"layer_types": ["full_attention"]}, "lacks a size"),
        ({"quantization_config": {"quant_method": "hqq"}}, "hqq"),
        ({"quantization_config": 3}, "quantization_config"),
    ],
)
def test_a_config_that_is_not_enough_is_refused_with_its_cause(changes, said, model, cli, tmp_path):
    config = json.loads((model() / "config.json").read_text()) | changes
    (tmp_path / "config.json").write_text(json.dumps(config))
    done = cli("plan", "gpu=mi300x", f"model={tmp_path}")
    assert (done.code, said in " ".join(done.err.split())) == (2, True), done.err

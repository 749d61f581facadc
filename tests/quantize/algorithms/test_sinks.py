"""What keeps rounded experts from spoiling attention sinks: the phase of MXFP4's grid, and a margin."""

import shutil
from types import SimpleNamespace

import pytest
import torch
import transformers
from helpers import dequantized, edit_tensors, tensors_in
from plans import exporter_for, plan_of

from hyperquant.config import catalog
from hyperquant.quantize import shares, sinks
from hyperquant.quantize.algorithms import two_sided
from hyperquant.quantize.algorithms.base import Block
from hyperquant.schemes.small_floats import round_to_mx

RANDOMNESS = torch.Generator().manual_seed(0)
WINDOWS = torch.randint(3, 320, (16, 64), generator=RANDOMNESS).tolist()
LONE_TOKENS = [[token] for token in range(3, 131)]
NORM = "model.layers.0.post_attention_layernorm.weight"


def phases_for(inputs, factors, scheme):
    expert = torch.nn.Linear(inputs.shape[1], 64).requires_grad_(False)
    linears = {expert: catalog.schemes()[scheme]}
    block = SimpleNamespace(experts={expert}, linears=linears, lone_inputs={expert: inputs}, add_up=dict)
    block.guards_sinks = True
    return sinks.grid_phases(block, [expert], factors)


def in_mxfp4(values):
    return round_to_mx(values, "fp4", 32)


def in_fp8(values):
    return (values / 8).to(torch.float8_e4m3fn).float() * 8


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(
    ("scheme", "rounded", "most"), [("mxfp4", in_mxfp4, 0.045), ("mxfp4_weight_only", in_fp8, 0.025)]
)
def test_massive_activations_land_on_the_grid_whatever_their_size(scheme, rounded, most, seed):
    torch.manual_seed(seed)
    inputs, factors = torch.randn(20, 1024), torch.rand(1024) + 0.5
    inputs[:, 7::32] = 1000 * torch.rand(32) + 200

    def worst_error(factors):
        return (rounded(inputs / factors) * factors / inputs - 1)[:, 7::32].abs().max()

    assert worst_error(factors * phases_for(inputs, factors, scheme)) < most < worst_error(factors) / 1.4


@pytest.mark.parametrize("scheme", ["mxfp4_fp8", "nvfp4", "uint4_wo_32", "ptpc_fp8"])
def test_other_schemes_keep_the_factors_that_balancing_chose(scheme):
    assert (phases_for(torch.randn(20, 64), torch.ones(64), scheme) == 1).all()


@pytest.mark.parametrize("seed", range(5))
def test_a_weak_token_that_is_unlike_the_others_gets_its_own_move(seed):
    torch.manual_seed(seed)
    inputs, moves = torch.randn(256) + 0.3 * torch.randn(200, 256), torch.randn(64).repeat(200, 1)
    inputs[0], moves[0] = torch.randn(256), torch.randn(64)
    weakness = torch.full((200, 1), 0.3)
    weakness[0] = 4
    moved = inputs @ sinks.Margin(inputs, moves, weakness).change_of_weights(torch.eye(256)).T
    share_of_its_move = (moved * moves).sum(1) / moves.square().sum(1)
    assert 0.55 < share_of_its_move[0] < 0.8
    assert 0.9 < share_of_its_move[1:].mean() < 1


def test_the_margin_spares_the_channels_that_other_tokens_use():
    power = torch.tensor([1000.0] * 32 + [1.0] * 32)
    margin = sinks.Margin(torch.ones(8, 64), torch.ones(8, 16), torch.ones(8, 1))
    used, idle = margin.change_of_weights(power.diag()).chunk(2, dim=1)
    torch.testing.assert_close(idle, 1000 * used, rtol=0.01, atol=0)


@pytest.fixture(scope="module")
def source(model, tmp_path_factory):
    """A mixture whose first tokens are alike, and whose experts give as much as the embedding, as in a trained one."""

    def change(tensors):
        embedding = tensors["model.embed_tokens.weight"]
        embedding += 2 * embedding[0]
        for name in tensors:
            tensors[name] *= 16 if "down_proj" in name else 1

    folder = shutil.copytree(model("qwen3_moe"), tmp_path_factory.mktemp("sinks") / "source")
    edit_tensors(folder, change)
    return folder


@pytest.fixture
def export(source, tmp_path):
    """Returns the tensors of a tuned export of a tiny mixture of experts."""

    def write(name, scheme, lone_tokens=LONE_TOKENS, source=source):
        words = ["recipe=mxfp4_moe_tuned", f"recipe.scheme={scheme}", "allow_emulated=true"]
        exporter_for(plan_of(source, *words)).write([WINDOWS, lone_tokens], tmp_path / name)
        return tensors_in(tmp_path / name)

    return write


def test_an_exports_norm_holds_one_phase_for_each_group(export, monkeypatch):
    with_phases = export("with", "mxfp4")
    monkeypatch.setattr(sinks, "_PHASES", [1.0])
    steps = 8 * (export("without", "mxfp4")[NORM].float() / with_phases[NORM].float()).log2().view(-1, 32)
    assert steps.max() > 0.8
    assert (steps - steps[:, :1].round()).abs().max() < 0.2


def test_the_margin_enlarges_first_tokens_that_it_has_not_seen(export, source, monkeypatch):
    def mean_log_size(tensors):
        whole = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
        for number, weight in enumerate(whole.requires_grad_(False).model.layers[0].mlp.experts.down_proj):
            layer = f"model.layers.0.mlp.experts.{number}.down_proj"
            stored = {key: tensors[f"{layer}.{key}"] for key in ("weight", "weight_scale")}
            weight.copy_(dequantized(catalog.schemes()["mxfp4_weight_only"], stored))
        states = whole(torch.arange(131, 320)[:, None], output_hidden_states=True).hidden_states[1]
        return states.norm(dim=-1).log().mean()

    # None of this model's first tokens is weak, so the usual margin would move them less than rounding does.
    monkeypatch.setattr(sinks, "_MARGIN", 0.5)
    with_margin = mean_log_size(export("with", "mxfp4_weight_only"))
    monkeypatch.setattr(sinks, "_MARGIN", 0)
    assert 0.002 < with_margin - mean_log_size(export("without", "mxfp4_weight_only")) < 0.05


@pytest.mark.parametrize(("scheme", "count"), [("mxfp4_weight_only", 2), ("ptpc_fp8", len(LONE_TOKENS))])
def test_there_is_no_margin_for_bos_and_the_template_alone_or_for_8_bits(scheme, count, export, monkeypatch):
    usual = export("usual", scheme, LONE_TOKENS[:count])
    monkeypatch.setattr(sinks, "_MARGIN", 1000)
    more = export("more", scheme, LONE_TOKENS[:count])
    assert all(torch.equal(usual[name].float(), more[name].float()) for name in usual)


def test_an_expert_of_zeros_stays_zeros(export, source, tmp_path):
    zeroed = [f"model.layers.0.mlp.experts.{number}.down_proj.weight" for number in range(4)]
    copy = shutil.copytree(source, tmp_path / "zeroed")
    edit_tensors(copy, lambda tensors: [tensors[name].zero_() for name in zeroed])
    tensors = export("export", "mxfp4", source=copy)
    for name in zeroed:
        stored = {"weight": tensors[name], "weight_scale": tensors[f"{name}_scale"]}
        assert not dequantized(catalog.schemes()["mxfp4"], stored).any()


@pytest.mark.parametrize(("first", "block"), [("mxfp4", 0), ("ptpc_fp8", 1)])
def test_the_margin_goes_to_the_first_block_with_4_bit_experts(first, block, source):
    layers = f"recipe.layers={{model.layers.0.mlp.experts: {first}}}"
    assert sinks.block_for_margins(plan_of(source, "recipe=mxfp4_moe_tuned", "recipe.scheme=mxfp4", layers)) == block


def test_experts_that_are_rounded_in_groups_get_the_same_phases_and_margins(export, monkeypatch):
    together = export("together", "mxfp4")
    monkeypatch.setattr(shares, "MOST_BYTES_FOR_A_GROUP", 1)
    apart = export("apart", "mxfp4")
    downs = [name for name in together if name.startswith("model.layers.0.") and name.endswith("down_proj.weight")]
    assert downs
    assert all((together[name] == apart[name]).float().mean() > 0.9 for name in downs)


def test_every_workers_rows_are_gathered_for_each_layer():
    one, two, three = torch.arange(6.0).view(3, 1, 2)
    workers = SimpleNamespace(from_all=lambda mine: [mine, [[two], [three], []]])
    block = SimpleNamespace(linears=["both", "theirs", "idle"], skeleton=one, _workers=workers)
    rows = Block.gather_rows(block, {"both": [one]})
    assert {name: it.tolist() for name, it in rows.items()} == {"both": [[0, 1], [2, 3]], "theirs": [[4, 5]]}


def test_4_bit_activations_get_the_larger_margin(export, monkeypatch):
    found = []
    monkeypatch.setattr(two_sided, "sink_margins", lambda block: found.append(sinks.sink_margins(block)) or {})
    for scheme, share in [("mxfp4_weight_only", 0.08), ("mxfp4", 0.2)]:
        export(scheme, scheme)
        assert found[-1]
        for margin in found[-1].values():
            torch.testing.assert_close(margin.moves.norm(dim=1), share * margin.weakness[:, 0].clamp(max=1))


def test_lone_tokens_do_not_hide_that_experts_saw_too_little_text(source, tmp_path):
    exporter = exporter_for(plan_of(source, "recipe=mxfp4_moe_tuned", "allow_emulated=true"))
    warnings = []
    exporter.context.progress.warn = warnings.append
    exporter.write([[WINDOWS[0][:24]], LONE_TOKENS], tmp_path / "export")
    assert any(warning.startswith("8 experts") and "fewer than 32" in warning for warning in warnings), warnings

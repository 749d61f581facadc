"""What hyperquant relies on in Quark beyond its public interface.

Each docstring names the file in quantize/quark_adapter that does. When a test of a fault fails, Quark may have
mended it, and the workaround can go.
"""

import inspect
import runpy
import sys
from types import SimpleNamespace

import onnx
import pytest
import torch
import transformers
from torch import nn

# The adapter must be the first to import Quark.
from hyperquant.quantize.quark_adapter import specs

# isort: split
from quark.torch import ModelQuantizer, export_onnx
from quark.torch.algorithm.awq.auto_smooth import AutoSmoothQuantProcessor
from quark.torch.algorithm.awq.awq import AwqProcessor
from quark.torch.algorithm.awq.scale import scale_fc_fc, scale_ln_fcs
from quark.torch.algorithm.gptaq.gptaq import GptaqProcessor
from quark.torch.algorithm.qronos.qronos import QronosProcessor
from quark.torch.algorithm.rotation.rotation_utils import get_rotation_matrix
from quark.torch.export.nn.modules.qparamslinear import QParamsLinear
from quark.torch.export.nn.modules.realquantizer import get_real_quantizer
from quark.torch.quantization.model_transformation import prepare_for_attention_quant
from quark.torch.quantization.nn.modules.quantize_linear import QuantLinear
from quark.torch.quantization.tensor_quantize import FakeQuantizeBase
from quark.torch.utils.pack import Pack_4_bits

CPU = torch.device("cpu")
WIDTH = 32


@pytest.fixture(autouse=True)
def seeded_without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def parameters(function):
    return list(inspect.signature(function).parameters)[1:]


def quantize(scheme, linear=None):
    model = nn.Sequential(linear or nn.Linear(WIDTH, 8, bias=False))
    return ModelQuantizer(specs.scheme_config(scheme)).quantize_model(model, [torch.randn(1, 4, WIDTH)])


class Block(nn.Module):
    def __init__(self, scheme, dtype):
        super().__init__()
        self.proj = QuantLinear.from_float(nn.Linear(WIDTH, WIDTH, bias=False, dtype=dtype), specs.layer_config(scheme))
        self.idle_expert = QuantLinear.from_float(nn.Linear(WIDTH, WIDTH, dtype=dtype), specs.layer_config(scheme))
        for module in self.modules():
            if isinstance(module, FakeQuantizeBase):
                module.disable_fake_quant()
                module.disable_observer()

    def forward(self, hidden, **_kwargs):
        return self.proj(hidden)


class OneBlockModel(nn.Module):
    """It has only what processors.py gives a processor for the model."""

    def __init__(self, scheme="uint4_wo_32", dtype=torch.float32):
        super().__init__()
        self.layers = nn.ModuleList([Block(scheme, dtype)])
        self.config = transformers.LlamaConfig()
        self.device = CPU
        self.inputs = [torch.randn(1, 64, WIDTH, dtype=dtype)]

    def forward(self, hidden, use_cache=False):
        return self.layers[0](hidden)


@pytest.fixture(params=["gptaq", "qronos"])
def error_feedback(request):
    """Quark's own GPTAQ or Qronos, ready to run on the layer `proj` of a BF16 block."""
    model = OneBlockModel(dtype=torch.bfloat16)
    config = getattr(specs, request.param)()
    config.inside_layer_modules = ["proj"]
    processor_class = {"gptaq": GptaqProcessor, "qronos": QronosProcessor}[request.param]
    return processor_class(model, config, model.inputs)


def test_a_layer_holds_its_quantizers_under_these_names():
    """processors.py"""
    grouped = OneBlockModel("uint4_wo_32").layers[0].proj
    assert grouped._weight_quantizer.group_size == 32
    assert grouped._input_quantizer is None
    assert not grouped._weight_quantizer.quant_spec.is_ocp_mxfp4()
    assert OneBlockModel("ptpc_fp8").layers[0].proj._weight_quantizer.group_size is None
    assert OneBlockModel("mxfp4").layers[0].proj._input_quantizer.quant_spec.is_ocp_mxfp4()


@pytest.mark.parametrize("scheme", ["fp8", "nvfp4"])
def test_a_static_input_scale_depends_only_on_the_extremes(scheme):
    """rounding.py shows the observers nothing else."""
    values = torch.randn(1, 9, WIDTH)
    extremes = torch.stack(values.aminmax()).repeat(1, 1, 16)
    scales = []
    for seen in (values, extremes):
        layer = QuantLinear.from_float(nn.Linear(WIDTH, 8), specs.layer_config(scheme))
        layer.get_quant_input(seen)
        last_stage = list(layer._input_quantizer.children())[-1] if scheme == "nvfp4" else layer._input_quantizer
        scales.append(last_stage.scale.item())
    assert scales[0] == scales[1] != 1


@pytest.mark.parametrize(
    ("scheme", "keys"),
    [
        ("fp8", {"weight_quantizer.scale", "input_quantizer.scale"}),
        ("uint4_wo_32", {"weight_quantizer.scale", "weight_quantizer.zero_point"}),
        ("nvfp4", {"weight_quantizer.0.scale", "weight_quantizer.1.scale", "input_quantizer.1.scale"}),
    ],
)
def test_a_packed_layer_names_its_tensors_after_its_quantizers(scheme, keys):
    """rounding.py"""
    packed = QParamsLinear.from_module(ModelQuantizer.freeze(quantize(scheme))[0], "quark", "reorder")
    assert packed.state_dict().keys() == {"weight", *keys}


def test_4_bit_integers_are_packed_by_the_method_that_we_replace(calls_to):
    """rounding.py"""
    assert parameters(Pack_4_bits.pack) == ["to_pack", "reorder"]
    calls = calls_to(Pack_4_bits, "pack")
    QParamsLinear.from_module(ModelQuantizer.freeze(quantize("uint4_wo_32"))[0], "quark", "reorder")
    assert (8, WIDTH) in [call["to_pack"].shape for call in calls]


@pytest.mark.parametrize("reorder", [True, False])
@pytest.mark.parametrize("qscheme", ["per_group", "per_channel"])
@pytest.mark.parametrize(("dtype", "lowest"), [("int4", -8), ("uint4", 0)])
def test_quark_packs_the_bytes_that_we_pack(dtype, lowest, qscheme, reorder):
    """rounding.py"""
    from hyperquant.quantize.quark_adapter.rounding import PackAtOnce

    packer = Pack_4_bits(qscheme, dtype)
    codes = torch.randint(lowest, lowest + 16, (16, 24), dtype=torch.int32)
    assert torch.equal(PackAtOnce(qscheme, dtype).pack(codes, reorder), packer.pack(codes, reorder))


def test_error_feedback_goes_through_the_two_steps_that_we_override(error_feedback, calls_to):
    """processors.py, which also supplies the source's inputs, since Quark takes the block's own for them."""
    assert parameters(type(error_feedback)._quantize_layer) == ["algo_instance", "layer", "group_size"]
    assert parameters(type(error_feedback)._collect_statistics)[3:5] == ["layer_inputs", "orig_layer_inputs"]
    collected = calls_to(error_feedback, "_collect_statistics")
    rounded = calls_to(error_feedback, "_quantize_layer")
    error_feedback.apply()
    assert torch.equal(collected[0]["orig_layer_inputs"][0], error_feedback.model.inputs[0])
    assert rounded[0]["layer"] is error_feedback.model.layers[0].proj
    assert rounded[0]["algo_instance"].nsamples > 0


def test_error_feedback_zeroes_an_expert_that_got_no_token(error_feedback, calls_to):
    """processors.py"""
    error_feedback.inside_layer_modules = ["idle_expert"]
    rounded = calls_to(error_feedback, "_quantize_layer")
    error_feedback.apply()
    assert rounded[0]["algo_instance"].nsamples == 0
    assert not error_feedback.model.layers[0].idle_expert.weight.any()


def test_error_feedback_gives_bf16_weights_fp32_scales(error_feedback):
    """processors.py"""
    error_feedback.apply()
    assert error_feedback.model.layers[0].proj._weight_quantizer.scale.dtype == torch.float32


def test_error_feedback_waits_for_the_cpu_as_for_a_gpu(error_feedback, monkeypatch):
    """processors.py"""
    waited_for = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda device=None: waited_for.append(device))
    error_feedback.apply()
    assert CPU in waited_for


def test_awq_searches_for_scales_in_the_step_that_we_override_with_the_helpers_that_we_call():
    """processors.py"""
    taken = ["module", "x", "w_max", "x_max", "module2inspect", "linears2scale", "fp16_output", "kwargs"]
    assert parameters(AwqProcessor._compute_best_scale) == taken
    model = OneBlockModel()
    processor = AwqProcessor(model, specs.awq(), model.inputs)
    assert processor._compute_loss(torch.zeros(4), torch.full([4], 3.0), torch.device("cpu")) == 9

    first = nn.Identity()
    with processor._capture_layer_output(first) as captured:
        nn.Sequential(first, nn.Linear(1, 1))(torch.ones(4))  # The second layer would raise, if it were reached.
    assert torch.equal(captured["output"], torch.ones(4))


def test_awq_clips_and_rounds_only_in_the_steps_that_we_override(calls_to, monkeypatch):
    """processors.py"""
    model = OneBlockModel()
    layer = model.layers[0].proj
    before = layer.weight.clone()
    with monkeypatch.context() as patches:
        patches.setattr(AwqProcessor, "_search_best_clip", lambda *_: [])
        patches.setattr(AwqProcessor, "_apply_quant", lambda *_: None)
        AwqProcessor(model, specs.awq(), model.inputs).apply()
    assert torch.equal(layer.weight, before)

    defaults = inspect.signature(AwqProcessor._compute_best_clip).parameters
    assert (defaults["n_grid"].default, defaults["max_shrink"].default) == (20, 0.5)
    calls = calls_to(AwqProcessor, "_compute_best_clip")
    AwqProcessor(model, specs.awq(), model.inputs).apply()
    _processor, linear, inputs = calls[0].values()
    assert linear is layer
    assert torch.equal(inputs, model.inputs[0])
    assert not torch.equal(layer.weight, before)


@pytest.mark.skipif(torch.cuda.is_available(), reason="Quark has the kernel where there is a GPU")
def test_autosmoothquant_cannot_round_to_mxfp4_on_a_cpu():
    """processors.py"""
    expected = ["w", "linear_layer", "get_scale_zp", "is_weight"]
    assert parameters(AutoSmoothQuantProcessor.pseudo_quantize_tensor) == expected
    model = OneBlockModel("mxfp4", torch.bfloat16)
    layer = model.layers[0].proj
    processor = AutoSmoothQuantProcessor(model, specs.autosmoothquant(), model.inputs)
    with pytest.raises(RuntimeError, match="only implemented in CUDA"):
        processor.pseudo_quantize_tensor(layer.weight, layer)


def test_per_token_scales_lie_along_axis_1_whatever_the_shape():
    """activations.py"""
    spec = specs.layer_config("ptpc_fp8").input_tensors
    tokens = torch.randn(4, WIDTH)
    tokens[0] *= 1e6

    def rounded(values):
        return get_real_quantizer(spec, None, real_quantized=False, float_dtype=torch.float32, device=CPU)(values)

    torch.testing.assert_close(rounded(tokens[None])[0, 1], tokens[1], rtol=0.07, atol=1e-3)
    assert not torch.allclose(rounded(tokens)[1], tokens[1], rtol=0.07, atol=1e-3)


@pytest.mark.slow
def test_probabilities_are_rounded_given_only_a_list_of_blocks_and_a_spec(model):
    """activations.py"""
    llama = transformers.AutoModelForCausalLM.from_pretrained(model(), attn_implementation="eager")
    as_a_model = nn.ModuleList([llama.model.layers[0]])
    as_a_model.config = llama.config
    quantizer = FakeQuantizeBase.get_fake_quantize(specs.attention_spec(), CPU)
    shapes = []
    quantizer.register_forward_pre_hook(lambda _, args: shapes.append(args[0].shape))
    config = SimpleNamespace(softmax_quant_spec=specs.attention_spec())
    prepare_for_attention_quant(as_a_model, config, lambda _spec: quantizer)
    llama(torch.arange(5)[None])
    assert shapes == [(1, 4, 5, 5)]


def test_a_width_without_a_hadamard_matrix_raises_value_error():
    """transforms.py"""
    with pytest.raises(ValueError, match=r"(?i)hadamard"):
        get_rotation_matrix(6, CPU, random=False)


def test_factors_move_out_of_a_norm_that_adds_one_to_its_gain():
    """transforms.py"""
    from transformers.models.gemma2.modeling_gemma2 import Gemma2RMSNorm

    norm = Gemma2RMSNorm(WIDTH)
    reader = nn.Linear(WIDTH, 8)
    hidden = torch.randn(3, WIDTH)
    normed = norm(hidden)
    output = reader(normed)
    scale_ln_fcs(norm, [reader], torch.full([WIDTH], 4.0))
    torch.testing.assert_close(norm(hidden), normed / 4)
    torch.testing.assert_close(reader(norm(hidden)), output)


def test_factors_move_out_of_a_layers_last_rows_whatever_they_compute():
    """transforms.py"""
    feeder = nn.Linear(8, 2 * WIDTH, bias=False)
    before = feeder.weight.clone()
    scale_fc_fc(feeder, nn.Linear(WIDTH, 8), torch.full([WIDTH], 4.0))
    torch.testing.assert_close(feeder.weight, torch.cat([before[:WIDTH], before[WIDTH:] / 4]))


@pytest.mark.slow
def test_the_onnx_export_fixes_the_shape_and_leaves_fp8_weights_in_fp32(tmp_path, calls_to):
    """tracing.py"""
    assert "dynamic_axes" not in inspect.signature(export_onnx).parameters
    calls = calls_to(torch.onnx, "export")
    export_onnx(quantize("fp8"), tmp_path, (torch.randn(1, 4, WIDTH),), opset_version=19)
    assert "dynamic_axes" not in calls[0]
    graph = onnx.load(tmp_path / "quark_model.onnx").graph
    types = {tensor.name: tensor.data_type for tensor in graph.initializer}
    rounded_at_load = [types.get(node.input[0]) for node in graph.node if node.op_type == "QuantizeLinear"]
    assert onnx.TensorProto.FLOAT in rounded_at_load


@pytest.mark.parametrize(("name", "value"), [("QUARK_DISABLE_COMPILE", "1"), ("QUARK_COUNT_OBSERVED_SAMPLES", "0")])
def test_a_setting_is_read_from_the_environment_during_the_import(name, value, monkeypatch):
    """startup.py sets it for no longer than that."""
    file = sys.modules["quark.torch.utils.constants"].__file__
    monkeypatch.delenv(name, raising=False)
    default = runpy.run_path(file)[name]
    monkeypatch.setenv(name, value)
    assert runpy.run_path(file)[name] == (value == "1") != default


def test_the_import_surveys_transformers_models_with_the_search_that_we_empty():
    """startup.py"""
    experts = sys.modules["quark.torch.utils.llm.module_replacement.quark_experts"]
    assert 'rglob("modeling_*.py")' in inspect.getsource(experts)

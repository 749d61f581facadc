# Read from ROCm/ATOM as of August 2026: atom/quant_spec.py, atom/config.py, atom/model_engine/ (model_runner.py,
# arg_utils.py), atom/model_ops/ (linear.py, moe.py) and atom/models/.
# tests/engines/test_atom.py runs its config parser on our exports. All else was only read.
name: atom
title: ATOM
version: "2026-08"
serve:
  # Left to itself it listens on every address. It has no `listen`, since it has never been started from here.
  command: [python, -m, atom.entrypoints.openai_server, --model, "{model}", --host, 127.0.0.1, --server-port, "8000"]
  kv_cache: [--kv_cache_dtype, fp8]
  speculation: [--method, mtp, --num-speculative-tokens, "1"]
  context: [--max-model-len, "{context}"]
  tensor_parallel: [--tensor-parallel-size, "{tp}"]
  trust_remote_code: [--trust-remote-code]

architectures:
  [DeepseekV3ForCausalLM, DeepseekV32ForCausalLM, DeepseekV4ForCausalLM, Glm4MoeForCausalLM, GlmMoeDsaForCausalLM,
   GptOssForCausalLM, KimiK25ForConditionalGeneration, KimiK3ForConditionalGeneration, LlamaForCausalLM,
   MiMoV2FlashForCausalLM, MiMoV2ForCausalLM, MiniMaxM2ForCausalLM, MiniMaxM3SparseForCausalLM,
   MiniMaxM3SparseForConditionalGeneration, Mistral3ForConditionalGeneration, MistralForCausalLM, MixtralForCausalLM,
   Qwen3ForCausalLM, Qwen3MoeForCausalLM, Qwen3NextForCausalLM, Qwen3_5ForConditionalGeneration,
   Qwen3_5MoeForCausalLM, Qwen3_5MoeForConditionalGeneration]
drafts: [deepseek_v3, deepseek_v32, deepseek_v4, glm_moe_dsa, mimo_v2_flash, qwen3_5_moe_text, qwen3_5_text, qwen3_next]
fuses_layers: true
kv_projections: [k, v]
kv_scales_in: []
scales_its_cache: true
expert_schemes_as_main: ["mxfp4*"]  # Their kernel is chosen by the activations in `global_quant_config`.

rules:  # The first rule that matches decides; no match means unsupported.
  - schemes: [fp8]
    gpus: [gfx942]
    support: unsupported
    why: it does not double the input scales of some layers for this GPU's FP8, which then compute wrongly
  - {schemes: [fp8, ptpc_fp8, fp8_block], gpus: [gfx942, gfx950], support: native}
  - {schemes: [mxfp8, mxfp4], gpus: [gfx950], support: native}
  - {schemes: [mxfp4_weight_only], layers: experts, gpus: [gfx942, gfx950], support: weight-only}
  - schemes: ["*int4*", "*int8"]
    gpus: [gfx942, gfx950]
    support: unsupported
    why: it takes integer weights for BF16, with no error
  - schemes: [mxfp8, mxfp4]
    gpus: [gfx942]
    support: unsupported
    why: its kernels for these layers need gfx950
  - gpus: [gfx942, gfx950]
    support: unsupported
    why: it goes by the weights' type alone, and would take these layers for another scheme
  - {support: unsupported, why: it is made for AMD Instinct GPUs from the MI300 series on}

kv_cache:
  - {gpus: [gfx942, gfx950], support: native}

attention:
  - {support: unsupported, why: it reads no scales for queries or probabilities}

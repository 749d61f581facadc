"""Tiny seeded models with real architectures, and text to feed them."""

import random

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

WORDS = [
    "the",
    "a",
    "river",
    "mill",
    "stone",
    "bread",
    "town",
    "carries",
    "grinds",
    "under",
    "old",
    "quiet",
    "north",
    "water",
    "wheel",
    "and",
    "of",
    "by",
    "seven",
]
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
SHAPE = {
    "vocab_size": 384,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.06,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": None,
}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 128}
ARCHITECTURES = {
    "llama": {"tie_word_embeddings": True},
    "mistral": {"tie_word_embeddings": False, "sliding_window": None},
    "qwen2": {},
    "qwen3": {"head_dim": 32},
    "phi3": {},
    "gemma2": {"head_dim": 32, "sliding_window": 16},
    "olmo2": {},
    "mixtral": EXPERTS,
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "head_dim": 32},
    "granitemoe": EXPERTS | {"tie_word_embeddings": True, "attention_multiplier": 0.17},
    "granitemoehybrid": EXPERTS
    | {
        "tie_word_embeddings": True,
        "attention_multiplier": 0.17,
        "layer_types": ["mamba", "attention"],
        "position_embedding_type": "nope",
        "shared_intermediate_size": 128,
        "mamba_n_heads": 8,
        "mamba_d_head": 32,
        "mamba_d_state": 16,
        "mamba_chunk_size": 16,
    },
}
# Only the tests of the families' files build these.
RARER_ARCHITECTURES = {
    "ministral": {"head_dim": 32},
    "gemma3_text": {"head_dim": 32, "sliding_window": 16},
    "granitemoeshared": ARCHITECTURES["granitemoe"] | {"shared_intermediate_size": 128},
    "qwen2_moe": ARCHITECTURES["qwen3_moe"] | {"shared_expert_intermediate_size": 128},
}
VISION_TOWER = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "image_size": 28,
    "patch_size": 14,
}


def sentences(count, seed=0, shortest=12, longest=60):
    randomness = random.Random(seed)
    return [" ".join(randomness.choices(WORDS, k=randomness.randint(shortest, longest))) + "." for _ in range(count)]


def make_tokenizer():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=320,
        special_tokens=["<s>", "</s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(sentences(50), trainer)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=CHAT_TEMPLATE
    )


def make_config(model_type, **changes):
    if model_type == "gemma3":
        text = make_config("gemma3_text", **changes)
        return transformers.Gemma3Config(text_config=text, vision_config=VISION_TOWER, mm_tokens_per_image=4)
    own_shape = (ARCHITECTURES | RARER_ARCHITECTURES).get(model_type, {})
    return transformers.AutoConfig.for_model(model_type, **(SHAPE | own_shape | changes))


def save_model(folder, model_type, seed=0, dtype=torch.bfloat16, **changes):
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(make_config(model_type, **changes))
    with torch.no_grad():
        # Gains of 1 and biases of 0 would hide an algorithm that mishandles them.
        for name, parameter in model.named_parameters():
            if "norm" in name or name.endswith(".bias"):
                parameter += 0.2 * torch.randn_like(parameter)
    model.to(dtype).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    (folder / "LICENSE").write_text("A test model, free for any use.\n")
    return folder

"""A model that is run one block at a time gives what the whole model gives."""

import pytest
import tiny
import torch
import transformers
from plans import reloaded_source, source_logits


@pytest.mark.slow
@pytest.mark.parametrize("model_type", tiny.ARCHITECTURES)
def test_running_block_by_block_gives_transformers_logits(model_type, model):
    source, sample = model(model_type), list(range(2, 42))
    ours = source_logits(source, sample)
    whole = transformers.AutoModelForCausalLM.from_pretrained(source, experts_implementation="eager")
    torch.testing.assert_close(ours, whole(torch.tensor([sample])).logits[0], rtol=0.02, atol=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "granitemoehybrid"])
def test_samples_that_share_a_batch_get_their_own_logits_in_their_own_order(family, model):
    source = model(family, dtype=torch.float32)
    samples = [[5, 6, 7], [8, 9], [10, 11, 12], [13, 14], [15, 16, 17, 18]]
    together = list(reloaded_source(source).logits(samples, lambda: None))
    for sample, logits in zip(samples, together, strict=True):
        torch.testing.assert_close(logits, source_logits(source, sample), rtol=1e-4, atol=1e-4)

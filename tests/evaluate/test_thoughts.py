"""Which part of what a model writes is scored as its answer."""

import pytest
import tiny
import torch
import transformers
from local_server import serving

from hyperquant.config.schema import Evaluation
from hyperquant.model.folder import read_folder
from hyperquant.text.thoughts import thought_marks

pytestmark = pytest.mark.slow
THOUGHTS = "Hm.\nThe mill, or the river?\nNot the river. "


def answer_of(backend, prompt, until):
    from lm_eval.api.instance import Instance

    backend.start_task(Evaluation())
    settings = {"until": until, "max_gen_toks": 12, "do_sample": False}
    return backend.generate_until([Instance("generate_until", doc={}, arguments=(prompt, settings), idx=0)])[0]


def in_process(folder, tokenizer, written):
    """A backend whose model writes this text, whatever it is asked."""
    from hyperquant.evaluate.backends import InProcess

    loaded = transformers.AutoModelForCausalLM.from_pretrained(folder)
    loaded.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    script = [*tokenizer.encode(written, add_special_tokens=False), tokenizer.eos_token_id]
    at = 0

    def force(_module, _args, kwargs, output):
        nonlocal at
        at = at + 1 if kwargs["input_ids"].shape[1] == 1 else 0
        output.logits[:, -1] = 99 * torch.eye(output.logits.shape[-1])[script[at]]

    loaded.register_forward_hook(force, with_kwargs=True)
    return InProcess(loaded, tokenizer=tokenizer, batch_size=1)


@pytest.mark.parametrize(("opening", "end"), thought_marks().items())
@pytest.mark.parametrize("opened_by_the_template", [False, True])
def test_only_what_follows_the_thoughts_is_scored(opening, end, opened_by_the_template, model):
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_tokens([opening, end], special_tokens=opened_by_the_template)
    prompt, written = "Which grinds? ", f"{THOUGHTS}{end}\n\nthe mill\nand more"
    prompt, written = (prompt + opening, written) if opened_by_the_template else (prompt, opening + written)
    assert answer_of(in_process(model(), tokenizer, written), prompt, ["\n"]) == "the mill"


@pytest.mark.parametrize(("written", "answer"), [("the mill\nand more", "the mill"), (f"<think>{THOUGHTS}", "")])
def test_a_plain_answer_is_kept_and_unfinished_thoughts_are_no_answer(written, answer, model):
    assert answer_of(in_process(model(), tiny.make_tokenizer(), written), "Which grinds? ", ["\n"]) == answer


@pytest.mark.parametrize("before", ["", f"<think>{THOUGHTS}</think>"])
def test_a_server_is_sent_four_stop_strings_and_the_answer_is_cut_at_all(before, model):
    from hyperquant.evaluate.backends import Served

    with serving(write=lambda _prompt, tokens: f"{before}the mill; and more"[:tokens]) as server:
        backend = Served(f"{server.url}/v1", "served", 512, read_folder(model()), trust=False)
        assert answer_of(backend, "Which grinds? ", ["\n", "Q:", "A:", "--", ";"]) == "the mill"

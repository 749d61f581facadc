"""The tokenizer of a source that is a GGUF file."""

import httpx
import pytest

from hyperquant.formats.gguf.source import ServedModel
from hyperquant.text.messages import Conversation
from hyperquant.text.template import Template


@pytest.mark.parametrize(
    ("date", "expected"),
    [("strftime_now('%Y-%m-%d')", "<s>2026-01-01 Hi"), ("date_string | default('26 Jul')", "<s>26 Jul Hi")],
)
def test_a_template_does_not_get_the_servers_date(date, expected):
    template = "{{ bos_token }}{{ " + date + " }} {{ messages[0].content }}"
    answers = {
        "/props": {"chat_template": template, "bos_token": "<s>", "eos_token": "</s>"},
        "/v1/models": {"data": [{"meta": {"n_vocab": 2}}]},
        "/tokenize": {"tokens": [0]},
        "/apply-template": {"prompt": "today Hi"},
    }
    server = httpx.MockTransport(lambda request: httpx.Response(200, json=answers[request.url.path]))
    model = ServedModel(httpx.Client(base_url="http://127.0.0.1", transport=server))
    assert Template(model, "model").write(Conversation([{"role": "user", "content": "Hi"}])) == expected

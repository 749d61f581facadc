"""A server of OpenAI's completions on 127.0.0.1, which answers from a model in transformers and notes what it is sent.

As a program, it takes the words of `vllm serve`, writes them to ./served, and fails on a quantized model.
"""

import json
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


class Server(ThreadingHTTPServer):
    """`logits` gives those of a prompt's token ids, or is False for none, and `write` the text that follows one."""

    def __init__(self, port, name, root, logits, write):
        super().__init__(("127.0.0.1", port), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.card = {"id": name, "root": root or name, "max_model_len": 512}
        self.logits, self.write = logits, write
        self.headers_seen = []
        self.busy_for = 0
        self.lock = threading.Lock()

    def choice(self, prompt, body):
        if not body.get("echo"):
            text = self.write(prompt, body["max_tokens"])
            for stop in body.get("stop", ()):
                text = text.partition(stop)[0]
            return {"text": text, "finish_reason": "length" if len(text.split()) >= body["max_tokens"] else "stop"}
        if self.logits is False:
            return {"text": ""}
        logprobs = [0.0] * len(prompt)
        if self.logits:
            with self.lock:
                of_all = self.logits(prompt).float().log_softmax(-1)
            logprobs = [None, *of_all[range(len(prompt) - 1), prompt[1:]].tolist()]
        return {"logprobs": {"token_logprobs": [*logprobs, 0.0], "top_logprobs": [{"": 0.0}] * (len(prompt) + 1)}}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self._reply(200, {"data": [self.server.card]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.server.busy_for:
            self.server.busy_for -= 1
            return self._reply(503, {"error": "It is busy."})
        if len(body.get("stop", ())) > 4:
            return self._reply(400, {"error": "vLLM takes four stop strings."})
        prompts = body["prompt"] if isinstance(body["prompt"][0], list) else [body["prompt"]]
        choices = [self.server.choice(prompt, body) | {"index": at} for at, prompt in enumerate(prompts)]
        words = sum(len(choice.get("text", "").split()) for choice in choices)
        return self._reply(200, {"choices": choices, "usage": {"completion_tokens": words}})

    def _reply(self, code, data):
        self.server.headers_seen.append(str(self.headers))
        self.send_response(code)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(data).encode())

    def log_message(self, *_words):
        pass


@contextmanager
def serving(name="served", root=None, logits=None, write=None):
    with Server(0, name, root, logits, write) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


if __name__ == "__main__":
    with Path("served").open("a") as log:
        print(*sys.argv[1:], file=log)
    if "quantization_config" in Path(sys.argv[2], "config.json").read_text():
        sys.exit("ValueError: this model cannot be loaded")
    Server(int(sys.argv[sys.argv.index("--port") + 1]), sys.argv[2], None, None, None).serve_forever()

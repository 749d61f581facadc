"""Runs inside SGLang's venv, for the GPU that its argument names. Each line of input is a JSON request."""

import sys

import sglang_without_a_gpu
from forking_server import serve

if __name__ == "__main__":
    sglang_without_a_gpu.refuse_the_network()
    sglang_without_a_gpu.pretend_to_have(sys.argv[1])
    sglang_without_a_gpu.do_without_threads()

    # SGLang looks at the GPU as it is imported.
    import sglang_modules

    sglang_modules.import_every_model()
    sglang_modules.note_choices()

    def modules(folder, reply, **options):
        with sglang_without_a_gpu.OnTheCpu():
            reply(sglang_modules.describe(folder, **options))

    serve({"modules": modules})

PYTHON ?= python3
BIN := .venv/bin
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct

.PHONY: demo test test-fast test-guards test-engines test-gpu test-lowest

demo: .venv/installed
	$(BIN)/hyperquant recipe=fp8 gpu=mi355x model=HuggingFaceTB/SmolLM2-135M-Instruct recipe.device=cpu

test: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy
	$(BIN)/pytest -n 2 --dist worksteal

test-fast: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/pytest -n 2 --dist worksteal -m "not slow and not engines and not long" --ignore tests/engines --ignore tests/contracts

test-guards: .venv/installed .venv-vllm/installed .venv-sglang/installed
	$(BIN)/pytest -n 2 --dist worksteal -m guard \
		--ignore tests/engines/test_llamacpp.py --ignore tests/engines/test_bench_for_real.py

test-engines: .venv/installed .venv-vllm/installed .venv-sglang/installed .venv-guidellm/installed
	$(BIN)/hyperquant setup llamacpp
	$(BIN)/pytest -n 2 --dist worksteal -m "engines or long"

# The report is printed however the checks end. What the jobs themselves print goes to the log.
test-gpu:
	@$(PYTHON) tests/gpu_install.py .venv-gpu
	@echo "Running the checks. outputs/gpu-report.txt gains a line for each, and outputs/gpu-log.txt has the details."
	@rm -f outputs/gpu-report.txt; \
		.venv-gpu/bin/python tests/gpu_check.py --report outputs/gpu-report.txt --model "$(MODEL)" \
			> outputs/gpu-log.txt 2>&1; \
		status=$$?; \
		echo; cat outputs/gpu-report.txt || tail -n 30 outputs/gpu-log.txt; \
		echo; echo "Exit code $$status. Please send back these lines, and outputs/gpu-log.txt if the code is not 0."; \
		exit $$status

# Tests with each dependency at the lowest version that pyproject.toml allows. torch's build for this takes several GB.
test-lowest:
	$(PYTHON) -m venv --clear .venv-lowest
	.venv-lowest/bin/pip install --quiet uv hatchling hypothesis pytest
	.venv-lowest/bin/uv pip install --quiet --python .venv-lowest --compile-bytecode --upgrade \
		--resolution lowest-direct --editable ".[joblib,nf4,onnx,slurm]"
	.venv-lowest/bin/pytest $(TESTS)

.venv/installed: pyproject.toml tested-versions.txt
	@echo "Installing hyperquant and its dependencies into .venv. This takes a few minutes."
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint tested-versions.txt --editable ".[dev,joblib,nf4,onnx,slurm]"
	touch $@

.venv-vllm/installed: tests/engines/install_vllm.py
	@echo "Installing vLLM into .venv-vllm. This takes a few minutes."
	$(PYTHON) -m venv .venv-vllm
	.venv-vllm/bin/python $<
	touch $@

.venv-sglang/installed: tests/engines/install_sglang.py
	@echo "Installing SGLang, without its kernels, into .venv-sglang. This takes about a minute."
	$(PYTHON) -m venv .venv-sglang
	.venv-sglang/bin/python $<
	touch $@

.venv-guidellm/installed:
	@echo "Installing guidellm into .venv-guidellm. This takes a few minutes."
	$(PYTHON) -m venv .venv-guidellm
	.venv-guidellm/bin/pip install --quiet torch==2.13.0 guidellm==0.8.1
	touch $@

.venv-llmcompressor/installed:
	@echo "Installing llm-compressor into .venv-llmcompressor. This takes a few minutes."
	$(PYTHON) -m venv .venv-llmcompressor
	.venv-llmcompressor/bin/pip install --quiet torch==2.13.0 transformers==5.16.1 llmcompressor==0.15.0
	touch $@

.venv-autoround/installed:
	@echo "Installing AutoRound into .venv-autoround. This takes a few minutes."
	$(PYTHON) -m venv .venv-autoround
	.venv-autoround/bin/pip install --quiet torch==2.13.0 transformers==5.16.1 auto-round==0.16.1 compressed-tensors==0.20.1
	touch $@

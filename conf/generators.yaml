# The load generators that `bench` drives: a command for one seeded load, and where its JSON result has each figure.
# A mapping among the words is passed as JSON.

# Read from benchmarks/serve.py of vLLM 0.35.0.
vllm:
  program: vllm
  words:
    [bench, serve, --backend, openai, --base-url, "{url}", --endpoint, /v1/completions, "--model={model}",
     --tokenizer, "{tokenizer}", --dataset-name, random, --random-input-len, "{input_len}", --random-output-len,
     "{output_len}", --random-range-ratio, "0", --num-prompts, "{requests}", --max-concurrency, "{concurrency}",
     --seed, "{seed}", --ignore-eos, --temperature, "0", --save-result, --result-filename, "{result}"]
  trust_remote_code: [--trust-remote-code]
  figures: &of_vllm
    completed: completed
    requests_per_second: request_throughput
    output_tokens_per_second: output_throughput
    total_tokens_per_second: total_token_throughput
    ttft_median_ms: median_ttft_ms
    ttft_p99_ms: p99_ttft_ms
    tpot_median_ms: median_tpot_ms
    tpot_p99_ms: p99_tpot_ms

# Read from benchmark/server_traffic.py and traffic_args.py of SGLang 1.0.1, and never run. Its data set `random`
# would download ShareGPT, and a range ratio of 1 is its way to say one length.
sglang:
  program: sglang
  beside: python
  words:
    [-m, sglang.benchmark.server_traffic, --backend, vllm, --base-url, "{url}", --model, "{tokenizer}",
     "--served-model-name={model}", --tokenizer, "{tokenizer}", --dataset-name, random-ids, --random-input-len,
     "{input_len}", --random-output-len, "{output_len}", --random-range-ratio, "1", --num-prompts, "{requests}",
     --max-concurrency, "{concurrency}", --seed, "{seed}", --output-file, "{result}"]
  figures: {<<: *of_vllm, total_tokens_per_second: total_throughput}

# guidellm 0.8. Its time per output token includes the first one; its inter-token latency is the others' TPOT. Its
# own rate of requests can miss those that end together at the close, so that comes from their count and `seconds`.
guidellm:
  program: guidellm
  words:
    [run, --backend, {kind: openai_http, target: "{url}", model: "{model}", request_format: /v1/completions},
     --tokenizer, {kind: huggingface_auto, model: "{tokenizer}"},
     --data, "kind=synthetic_text,prompt_tokens={input_len},output_tokens={output_len}",
     --profile, "kind=concurrent,streams={concurrency}", --constraint, "kind=max_requests,count={requests}",
     --seed, "kind=static,value={seed}", --output, {kind: json, path: "{result}"}, --disable-console-interactive]
  seconds: benchmarks.0.duration
  root: benchmarks.0.metrics
  figures:
    completed: request_totals.successful
    output_tokens_per_second: output_tokens_per_second.successful.mean
    total_tokens_per_second: tokens_per_second.successful.mean
    ttft_median_ms: time_to_first_token_ms.successful.median
    ttft_p99_ms: time_to_first_token_ms.successful.percentiles.p99
    tpot_median_ms: inter_token_latency_ms.successful.median
    tpot_p99_ms: inter_token_latency_ms.successful.percentiles.p99

# What an editor says of each key of a recipe. After a change here or to the keys themselves, run
#   hyperquant schema > conf/recipe.schema.json
extends: The recipe that this one starts from, by name or path. Sections are merged, and a list replaces a list.
description: One line, for `hyperquant list` and the report.
model: The model or the LoRA adapter to quantize, as a hub id or a folder. model= on the command line replaces it.
revision: The model's commit on the hub.
base_model: If the model is a LoRA adapter, the model to merge it into, in place of the one that the adapter names.
base_revision: That base's commit on the hub.
scheme: The scheme of every layer that `layers` does not name.
goal: A limit on size or error, in place of a scheme. A search then chooses each layer's scheme.
goal.max_kl: The largest KL divergence from the source that the search may accept, in nats.
goal.max_gb: The most that the weights may take, in GB.
goal.quality: A named limit on the KL divergence, in place of max_kl.
goal.schemes: The schemes that the search may choose from. With none, it takes those that run well on the GPU.
goal.effort: How much work goes into rounding each trial.
engine: The engine that will serve the model. engine= on the command line replaces it.
tp: How many GPUs will share each layer. tp= on the command line replaces it.
kv_cache: fp8 quantizes the KV cache.
min_kv_scale: A floor for the KV cache's scales.
attention: fp8 quantizes attention's queries and probabilities, and needs kv_cache too. For attention's weights, use `layers`.
algorithm: An algorithm that lessens the error, or a list of them in the order in which they run.
smoothing_strength: smoothquant's alpha, from 0 to 1. The default is 0.5.
gptq_damping: The share of its diagonal's mean that gptq adds to a Hessian. The default is 0.05.
include_layers: Patterns of the only layers that get `scheme`, such as experts. With none, all of them do.
exclude_layers: Patterns of layers to leave as they are, such as "*down_proj", first:1 or re:.*gate$.
layers: A map from pattern to scheme, for layers that get another scheme. The last pattern that matches wins.
template: Attention's projections, for a model whose names for them are unusual.
template.kv_layers: Patterns of the layers that make the keys and the values.
template.q_layers: Patterns of the layers that make the queries.
calibration: The text that static scales and algorithms learn from.
calibration.dataset: A file, a data set on the hub, general for the shipped text, or self for text that the model writes.
calibration.samples: How many samples to take.
calibration.seq_len: The most tokens in each sample.
calibration.seed: The seed that chooses the samples of general or self text.
calibration.subset: The subset of a data set on the hub.
calibration.split: The split of a data set on the hub.
calibration.column: The column that holds the text.
calibration.batch_size: How many samples run at once.
calibration.general_samples: How many samples of general are added to another dataset.
device: Where to quantize. Where the model will be served is set by gpu= on the command line.
export: The files to write.
export.format: Their format. safetensors is Quark's, which vLLM and SGLang read.
evaluation: How the export is measured against its source, and the gates that it must pass.
evaluation.text: The text on which fidelity is measured, named as in calibration.dataset. null turns fidelity off.
evaluation.samples: How many samples to take.
evaluation.seq_len: The most tokens in each sample.
evaluation.seed: The seed that chooses the samples of general or self text.
evaluation.subset: The subset of a data set on the hub.
evaluation.split: The split of a data set on the hub.
evaluation.column: The column that holds the text.
evaluation.tasks: The names of lm-eval's tasks or groups, or of your own in task_dir=.
evaluation.limit: The most documents for each task, the most prompts for answers, and the most windows for perplexity.
evaluation.num_fewshot: How many worked examples go before each question. null leaves it to each task.
evaluation.chat_template: Whether tasks' prompts go through the chat template. With null, only those of IFEval do.
evaluation.batch_size: The batch size of the transformers backend.
evaluation.backend: Where tasks and answers run.
evaluation.perplexity: wikitext or a .txt file, on which to measure perplexity as papers do.
evaluation.max_gap: The share that any task's metric may lose, such as 0.03. null turns this gate off.
evaluation.max_kl: The largest KL divergence from the source that passes the gate, in nats.
evaluation.strict: Whether the gate also fails a metric that has too few samples to tell, or that cannot be judged.
evaluation.answers: true has both models answer the built-in prompts, and a file has them answer yours. A clear worsening misses the gate.
evaluation.answer_tokens: The most tokens in an answer. One that needs more counts as never ending.
digests: What the recipe's local files held when a run wrote it. A job compares them with the files that it finds.
digests.model: The digest of a local model.
digests.base_model: The digest of an adapter's local base.
digests.calibration: The digest of a local calibration text.
digests.evaluation: The digest of a local evaluation text.
digests.perplexity: The digest of a local text for perplexity.
digests.answers: The digest of a file of prompts.
digests.tasks: The digest of each task from task_dir=, by its name.

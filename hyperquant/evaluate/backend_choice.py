"""Where `backend: auto` runs the tasks: in vLLM if it can serve both models here, and else in transformers."""

from hyperquant.config.schema import Request
from hyperquant.core.errors import RequestError
from hyperquant.planning.adapters import NOT_ON_DISK
from hyperquant.planning.fit import estimate_fit, kv_cache_of
from hyperquant.planning.plan import Plan
from hyperquant.planning.verdict import judge_variant
from hyperquant.runtime.devices import Devices
from hyperquant.serve.server import find_engine


def why_not_vllm(plan: Plan, devices: Devices) -> str | None:
    """The reason, as a sentence, why vLLM cannot serve the plan's source and export here, or None if it can."""
    request = plan.request
    if request.engine != "vllm":
        return "The export is made for another engine."
    if plan.source.merge:
        return NOT_ON_DISK
    try:
        find_engine(request)
    except RequestError as error:
        return error.problems[0].message
    if devices.first.type == "cpu":
        return "The job runs on the CPU."
    if devices.first.index:
        return f"It would not keep to {devices.first}."
    if len(devices.all) < request.tp:
        return f"tp={request.tp} needs more GPUs than this job has."
    gpu = devices.profile()
    if gpu is None:
        return f"No GPU profile matches this machine's {devices.name}."
    refusals = judge_variant(on_this_machine(request, devices), plan).refusals
    if refusals:
        return refusals[0].message
    kv_cache = kv_cache_of(plan.source, plan.anatomy, request.tp, in_fp8=False)
    weights = sum(tensor.bytes for tensor in plan.source.stored_tensors.values())
    source_fit = estimate_fit(plan.source, kv_cache, weights, gpu, request.tp, request.context)
    if not source_fit.fits:
        return f"The source does not fit {gpu.name} with tp={request.tp} and a context of {source_fit.context:,}."
    return None


def on_this_machine(request: Request, devices: Devices) -> Request:
    """The request as one to serve with vLLM on these devices, which need not be the GPU that it names."""
    return request.model_copy(update={"engine": "vllm", "gpu": devices.profile() or request.gpu})

import pytest

from hyperquant.config.compose import request_from
from hyperquant.jobs.planner import judge


@pytest.fixture
def verdict(model):
    """verdict("tp=2") is the plan's verdict on the fp8 recipe for a tiny model, with those overrides."""

    def of(*words, model_type="llama", **changes):
        return judge(request_from(["recipe=fp8", "gpu=mi355x", f"model={model(model_type, **changes)}", *words]))

    return of

"""Version 0.2 did not check that an engine finds each layer, so a sweep does that before it reuses such an export."""

from contextlib import suppress

from hyperquant.config import catalog
from hyperquant.core.errors import Problem, RequestError
from hyperquant.core.run_files import read_result
from hyperquant.formats import format_named
from hyperquant.jobs.folder import RunFolder
from hyperquant.planning.plan import Plan


def can_be_reused(folder: RunFolder, plan: Plan) -> bool:
    """Returns whether the plan's engine loads the folder's export as it is stored.

    If it does not, and the request does not allow overwriting it, this raises RequestError instead.
    """
    faults: list[Problem] = []
    with suppress(RequestError):
        # An export with checksums has passed this check when it was verified.
        if not read_result(folder.path).export_checksums:
            export_format = format_named(plan.recipe.format.name)
            faults = export_format.misread_layers(folder.model, catalog.engine(plan.request.engine))
    if faults and not plan.request.overwrite:
        message = f"An earlier version made {folder.model}, with a fault in {faults[0].where}. {faults[0].message}"
        raise RequestError(Problem("output_dir", message, "Do not serve it. Add overwrite=true to make it again."))
    return not faults

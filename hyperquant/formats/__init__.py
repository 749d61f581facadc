"""The formats of an export. Each writes one, verifies it, and runs it; no stage knows them apart."""

from importlib import import_module

from hyperquant.formats.base import Format
from hyperquant.planning.plan import Plan
from hyperquant.runtime.source import Workbench

__all__ = ["Format", "format_for"]


def format_for(bench: Workbench, plan: Plan) -> Format:
    """Each is imported only when it is used, since some need an optional package."""
    name = plan.recipe.format
    chosen: Format = getattr(
        import_module(f"hyperquant.formats.{name.replace('safetensors', 'quark')}.exporter"), name.capitalize()
    )(bench, plan)
    return chosen

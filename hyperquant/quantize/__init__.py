"""The single executor: a Plan into an export, and an export back into a model. Only this package imports Quark."""

from hyperquant.quantize.quark_adapter.startup import import_quark

import_quark()

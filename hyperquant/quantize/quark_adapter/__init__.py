"""All that hyperquant asks of Quark. No other package imports it."""

from hyperquant.quantize.quark_adapter.startup import import_quark

import_quark()

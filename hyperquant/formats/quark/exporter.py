"""Writes, verifies and reloads a Quark checkpoint."""

from typing import Any

from hyperquant.formats.quark.contents import Contents
from hyperquant.formats.shards import SchemeExporter
from hyperquant.quantize.executor import Executor
from hyperquant.quantize.quark_adapter import specs


class QuarkExporter(SchemeExporter):
    contents_type = Contents

    def quantization_config(self, executor: Executor) -> dict[str, Any]:
        # Quark's importer reads only the first rotation.
        algorithm_configs = sorted(self.algorithm_configs(executor), key=_is_not_online)
        return specs.quantization_config(self.plan, algorithm_configs)


def _is_not_online(algorithm_config: Any) -> bool:
    return getattr(algorithm_config, "online_config", None) is None


EXPORTER = QuarkExporter

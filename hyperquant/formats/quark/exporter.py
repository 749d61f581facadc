"""Writes, verifies and reloads a Quark checkpoint."""

from pathlib import Path
from typing import Any

from hyperquant.formats.checks.report import with_plan_faults
from hyperquant.formats.findings import Verification
from hyperquant.formats.quark.contents import Contents
from hyperquant.formats.quark.declaration import QuarkConfig
from hyperquant.formats.quark.decoder import QuarkDecoder
from hyperquant.formats.quark.verify import verify
from hyperquant.formats.shards import ShardExporter
from hyperquant.model.checkpoint import Checkpoint
from hyperquant.model.folder import survey
from hyperquant.quantize.executor import Executor
from hyperquant.quantize.quark_adapter import specs
from hyperquant.runtime.reload import Decoder


class QuarkExporter(ShardExporter):
    def quantization_config(self, executor: Executor) -> dict[str, Any]:
        # Quark's importer reads only the first rotation.
        algorithm_configs = sorted(self.algorithm_configs(executor), key=_is_not_online)
        return specs.quantization_config(self.plan, algorithm_configs)

    def decoder(self, export: Checkpoint) -> Decoder:
        return QuarkDecoder(QuarkConfig(export.config["quantization_config"]), self.plan.inputs_as)

    def verify(self, folder: Path) -> Verification:
        export, damage = survey(folder)
        contents = Contents(export, self.plan.source, is_ours=True)
        found = verify(contents, self.context.workers, self.context.devices.first)
        return with_plan_faults(found, damage, contents, self.plan)


def _is_not_online(algorithm_config: Any) -> bool:
    return getattr(algorithm_config, "online_config", None) is None

"""Writes, verifies and reloads a Quark checkpoint."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hyperquant.config import catalog
from hyperquant.core.errors import Problem
from hyperquant.formats.findings import Verification
from hyperquant.formats.quark.as_loaded import misread_layers, unshared_scales
from hyperquant.formats.quark.contents import Contents
from hyperquant.formats.quark.declaration import QuarkConfig
from hyperquant.formats.quark.decoder import QuarkDecoder
from hyperquant.formats.quark.unpacked import unpacked
from hyperquant.formats.quark.verify import verify
from hyperquant.formats.shards import ShardExporter
from hyperquant.model.anatomy import anatomy_of
from hyperquant.model.checkpoint import Checkpoint
from hyperquant.model.folder import survey
from hyperquant.quantize.executor import Executor
from hyperquant.quantize.quark_adapter import specs
from hyperquant.runtime.reload import Decoder


class QuarkExporter(ShardExporter):
    def quantization_config(self, executor: Executor) -> dict[str, Any]:
        algorithm_configs = []
        for algorithm in executor.algorithms:
            config = algorithm.quark_config()
            if config is not None:
                algorithm_configs.append(config)
        # Quark's importer reads only the first rotation.
        algorithm_configs.sort(key=_is_not_online)
        return specs.quantization_config(self.plan, algorithm_configs)

    def decoder(self, export: Checkpoint) -> Decoder:
        return QuarkDecoder(QuarkConfig(export.config["quantization_config"]))

    def verify(self, folder: Path) -> Verification:
        export, damage = survey(folder)
        contents = Contents(export, self.plan.source, is_ours=True)
        found = verify(contents, self.context.workers, self.context.devices.first)
        faults = [*damage, *found.faults, *self._departures_from_plan(contents)]
        engine = catalog.engine(self.plan.request.engine)
        if engine.fuses_layers and not faults:
            anatomy = anatomy_of(unpacked(export))
            faults += misread_layers(contents, anatomy, engine)
            faults += unshared_scales(contents, anatomy, engine)
        return Verification(tuple(faults), found.layer_errors)

    def _departures_from_plan(self, contents: Contents) -> Iterator[Problem]:
        planned = {layer.name: catalog.schemes()[name] for layer, name in self.plan.selection.schemes.items()}
        written = {layer.name: layer.scheme for layer in contents.quantized}
        for name in sorted(planned.keys() | written.keys()):
            if planned.get(name) != written.get(name):
                yield Problem(name, "It was not quantized as the recipe asks.", "Please report this.")
        for name in sorted({layer.name for layer in self.plan.rotated_inputs} ^ contents.rotated_inputs):
            yield Problem(name, "Its input is not rotated as the plan says.", "Please report this.")


def _is_not_online(algorithm_config: Any) -> bool:
    return getattr(algorithm_config, "online_config", None) is None

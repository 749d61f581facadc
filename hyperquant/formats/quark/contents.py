"""The contents of a Quark checkpoint, for the shared checks."""

from functools import cached_property

from hyperquant.formats.checks.contents import ExportContents
from hyperquant.formats.quark.declaration import QuarkConfig


class Contents(ExportContents):
    @cached_property
    def declared(self) -> QuarkConfig:
        return QuarkConfig(self.export.config["quantization_config"])

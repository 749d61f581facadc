"""The contents of a Quark checkpoint, for the shared checks."""

from functools import cached_property
from typing import TYPE_CHECKING

from hyperquant.formats.checks.contents import ExportContents
from hyperquant.formats.quark.declaration import QuarkConfig

if TYPE_CHECKING:
    from hyperquant.formats.scheme_decoder import SchemeDecoder


class Contents(ExportContents):
    @cached_property
    def declared(self) -> QuarkConfig:
        return QuarkConfig(self.export.config["quantization_config"])

    def decoder(self) -> "SchemeDecoder":
        from hyperquant.formats.quark.decoder import QuarkDecoder

        return QuarkDecoder(self.declared)

"""Runs inside vLLM's venv, which has no torchvision. Models with a tower import it, though we show them no picture."""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from unittest.mock import MagicMock


class _Anything(ModuleType):
    __version__ = "0.28.0"

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        setattr(self, name, MagicMock(name=name))
        return getattr(self, name)


class _Importer:
    def find_spec(self, name, _path=None, _target=None):
        if name.partition(".")[0] == "torchvision":
            return ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return _Anything(spec.name)

    def exec_module(self, _module):
        pass


sys.meta_path.append(_Importer())

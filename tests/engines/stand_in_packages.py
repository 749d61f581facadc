"""Runs inside an engine's venv: stands in for packages that the engine imports, but that the tests never call."""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from unittest.mock import MagicMock

# Others derive classes from these, or test for their instances.
_CLASSES = ("Object", "JITFunction")


class _Anything(ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        setattr(self, name, type(name, (), {}) if name in _CLASSES else MagicMock(name=name))
        return getattr(self, name)


class _Importer:
    def __init__(self, packages, version):
        self._packages = packages
        self._version = version

    def find_spec(self, name, _path=None, _target=None):
        if name.partition(".")[0] in self._packages:
            return ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return _Anything(spec.name)

    def exec_module(self, module):
        module.__version__ = self._version


def stand_in_for(packages, version):
    """From now on these packages and all their modules can be imported, and have every name."""
    sys.meta_path.append(_Importer(packages, version))

"""Every private name of another library that hyperquant uses must appear in a contract test in this folder."""

import ast
import re
from pathlib import Path

import pytest

HERE = Path(__file__)
PACKAGE = HERE.parents[2] / "hyperquant"
TAKE_NAMES_AS_TEXT = {"getattr", "hasattr", "setattr", "delattr", "patch", "patch.object", "import_module"}


def names_defined(nodes):
    names = set()
    for node in nodes:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self":
            names.add(node.attr)
    return names


def names_used(nodes):
    """Attributes, keyword arguments, and names that are given as text to getattr, patch and their like."""
    names = set()
    for node in nodes:
        if isinstance(node, ast.Attribute):
            names.add(node.attr)
        elif isinstance(node, ast.keyword) and node.arg:
            names.add(node.arg)
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in TAKE_NAMES_AS_TEXT:
            for argument in node.args:
                if isinstance(argument, ast.Constant) and isinstance(argument.value, str):
                    names.update(argument.value.split("."))
    return names


def names_imported(nodes):
    names = set()
    for node in nodes:
        if isinstance(node, ast.Import):
            for alias in node.names:
                names.update(alias.name.split("."))
        elif isinstance(node, ast.ImportFrom) and node.level == 0 and not node.module.startswith("hyperquant"):
            names.update(node.module.split("."))
            names.update(alias.name for alias in node.names)
    return names


def methods_overridden(nodes):
    """An override is defined in our code too. It shows by calling super(), or by having no caller of ours."""
    methods = set()
    called_by_us = set()
    called_on_parent = set()
    for node in nodes:
        if isinstance(node, ast.ClassDef):
            for member in node.body:
                # A decorator, such as pydantic's validator, is a caller.
                if isinstance(member, ast.FunctionDef) and not member.decorator_list:
                    methods.add(member.name)
        elif isinstance(node, ast.Attribute) and ast.unparse(node.value) == "super()":
            called_on_parent.add(node.attr)
        elif isinstance(node, ast.Attribute):
            called_by_us.add(node.attr)
    return called_on_parent | (methods - called_by_us)


def borrowed_private_names(source):
    """Our own private names stay within their file, so one that the file does not define is another library's."""
    nodes = list(ast.walk(ast.parse(source)))
    borrowed = (names_used(nodes) - names_defined(nodes)) | names_imported(nodes) | methods_overridden(nodes)
    return {name for name in borrowed if name.startswith("_") and not name.endswith("__")}


@pytest.mark.slow
def test_each_borrowed_private_name_has_a_contract_test():
    mentioned = set()
    for file in HERE.parent.glob("test_*.py"):
        if file != HERE:
            mentioned.update(re.findall(r"\w+", file.read_text()))

    files = sorted(PACKAGE.rglob("*.py"))
    assert files
    missing = []
    for file in files:
        for name in sorted(borrowed_private_names(file.read_text()) - mentioned):
            missing.append(f"{file.relative_to(PACKAGE)}: {name}")
    assert not missing, "Use a public name, or add a test to tests/contracts, for:\n" + "\n".join(missing)


@pytest.mark.parametrize(
    "source",
    [
        "import library._secret.part",
        "from library._secret import name",
        "from library import _secret as name",
        "model._secret",
        "model._secret = 1",
        "load(_secret=1)",
        "getattr(model, '_secret', None)",
        "patch('library._secret')",
        "patch.object(Model, '_secret')",
        "replaced(Model, _secret=None)",
        "class Ours(Theirs):\n def run(self): return self._secret",
        "class Ours(Theirs):\n def _secret(self): pass",
        "class Mixin:\n def _secret(self): super()._secret()\n def run(self): self._secret()",
    ],
)
def test_the_scan_finds_each_way_of_borrowing(source):
    assert borrowed_private_names(source) == {"_secret"}


def test_the_scan_leaves_our_own_names_alone():
    source = "class Ours(Theirs):\n def __init__(self): self._value = self._make()\n def _make(self): self._value"
    assert borrowed_private_names(source) == set()

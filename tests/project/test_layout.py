"""Rules of the source's layout that `lint-imports` cannot check."""

import ast
from graphlib import TopologicalSorter

from rig import CHECKOUT

from gpuwrap import passthrough, runtimes
from gpuwrap.runtimes.menu import Menu
from gpuwrap.settings.options import REQUESTING, TABLE

MODULES = {
    ".".join(path.relative_to(CHECKOUT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (CHECKOUT / "gpuwrap").rglob("*.py")
}


def imported_by(path):
    """The modules of gpuwrap's that a file imports anywhere, also in a function or for a type."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                yield submodule if submodule in MODULES else node.module


def test_no_modules_import_each_other_in_a_circle():
    """`lint-imports` compares only siblings, so it misses a circle through an `__init__.py`."""
    graph = {name: MODULES.keys() & set(imported_by(path)) for name, path in MODULES.items()}
    assert "gpuwrap.launch.decide" in graph["gpuwrap.wrap.command"]
    TopologicalSorter(graph).prepare()


def test_the_pass_through_knows_every_line_that_needs_gpuwrap():
    menus = [runtimes.get(name).menu for name in runtimes.RUNTIMES]
    groups = {
        word for menu in menus for word, each in menu.subcommands.items() if isinstance(each, Menu)
    }
    assert set(passthrough.PROGRAMS) == runtimes.RUNTIMES.keys()
    assert set(passthrough.GROUPS) == groups
    assert {word for menu in menus for word, _ in menu.actions()} == passthrough.SERVED
    variables = {entry.variable for entry in TABLE if entry.name in REQUESTING}
    assert set(passthrough.REQUEST_VARIABLES) == variables

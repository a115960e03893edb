"""What the source must look like: who imports whom, how full a folder is, and what types say."""

import ast
import collections
import functools
import os
import pathlib
import re

import pytest

ROOT = pathlib.Path(__file__).parents[2]
PACKAGES = "kernels", "layers", "reference"
SOURCES = [*ROOT.glob("tilemax/*.py"), *(x for p in PACKAGES for x in (ROOT / p).rglob("*.py"))]

# A part may import those in the rows below its own. `tilemax` is the files in that folder.
LEVELS = [
    {"layers"},
    {"tilemax"},
    {"measure"},
    {"attention", "losses"},
    {"rows"},
    {"callbacks", "tile"},
    {"transforms", "mosaic"},
    {"dispatch"},
    {"checks", "jax_internals"},
]
LEVEL = {part: level for level, parts in enumerate(LEVELS) for part in parts}


@functools.cache
def tree_of(path):
    return ast.parse(path.read_text())


def imports(tree):
    """The full name of each thing imported, in functions too."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def part_of(name):
    """None for other packages, and for `tilemax.kernels` itself, which is empty."""
    match name.removesuffix(".__init__").split("."):
        case ["tilemax", "kernels", part, *_] | ["tilemax", ("layers" | "reference") as part, *_]:
            return part
        case ["tilemax", "kernels"]:
            return None
        case [("tilemax" | "tests" | "bench" | "examples" | "docs") as part, *_]:
            return part


def module_of(path):
    name = ".".join(path.relative_to(ROOT).with_suffix("").parts)
    return "tilemax." + name.removeprefix("tilemax.")


def may_import(module, name):
    own, other = part_of(module), part_of(name)
    if other in (None, own) or (module, other) == ("tilemax.__init__", "reference"):
        return True
    return own in LEVEL and other in LEVEL and LEVEL[own] < LEVEL[other]


def test_imports_point_one_way():
    pairs = [(module_of(path), name) for path in SOURCES for name in imports(tree_of(path))]
    assert {part_of(module) for module, _ in pairs} == {*LEVEL, "reference"}
    assert [pair for pair in pairs if not may_import(*pair)] == []


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("tilemax.kernels.mosaic.launch", "tilemax.kernels.attention.api.attention"),
        ("tilemax.kernels.tile.axes", "tilemax.kernels.callbacks"),
        ("tilemax.kernels.rows.folds", "tilemax.softmax"),
        ("tilemax.kernels.losses.api", "bench.sass"),
        ("tilemax.layers.dense", "tilemax.reference.attention"),
        ("tilemax.reference.rows", "tilemax.kernels.checks"),
    ],
)
def test_an_import_the_wrong_way_is_seen(module, name):
    assert not may_import(module, name)


def private_names(tree):
    """Imported from JAX's private modules, or reached through a name that was imported from JAX."""
    from_jax = {
        (alias.asname or alias.name).split(".")[0]
        for node in ast.walk(tree)
        if isinstance(node, ast.Import | ast.ImportFrom)
        for alias in node.names
        if getattr(node, "module", alias.name).startswith("jax")
    }
    paths = [ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
    names = [x for x in imports(tree) if x.startswith("jax")]
    names += [x for x in paths if re.fullmatch(r"[\w.]+", x) and x.split(".")[0] in from_jax]
    return [name for name in names if re.search(r"^jaxlib|\._[^_]", name)]


def test_private_names_of_jax_stay_in_one_package():
    users = {path.parent.name for path in SOURCES if private_names(tree_of(path))}
    assert users == {"jax_internals"}
    assert private_names(ast.parse("from jax import core as c; c._hidden")) == ["c._hidden"]


def test_a_folder_has_at_most_16_files():
    sizes = collections.Counter()
    for top in (*PACKAGES, "tilemax", "tests", "bench", "examples", "docs"):
        for folder, inner, files in os.walk(ROOT / top):
            inner[:] = [name for name in inner if name not in ("__pycache__", "results")]
            sizes[os.path.relpath(folder, ROOT)] = len(files)
    assert {folder: size for folder, size in sizes.items() if size > 16} == {}


def test_few_annotations_are_any_and_no_alias_hides_it():
    nodes = [node for path in SOURCES for node in ast.walk(tree_of(path))]
    given = (getattr(node, field, None) for node in nodes for field in ("annotation", "returns"))
    annotations = [ast.unparse(x) for x in given if x is not None]
    is_any = re.compile(r"(typing\.)?Any( \| None)?").fullmatch
    assert sum(map(bool, map(is_any, annotations))) <= 0.08 * len(annotations)
    aliases = [node for node in nodes if isinstance(node, ast.Assign | ast.TypeAlias)]
    assert [ast.unparse(node) for node in aliases if is_any(ast.unparse(node.value))] == []

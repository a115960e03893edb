"""JAX's private parts are loaded only for a kernel, fail loudly, and are left as they were."""

import ast
import json
import pathlib
import subprocess
import sys

import jax
import pytest
from jax.extend.mlir import ir
from jax.interpreters import mlir

from tilemax.kernels.mosaic.lowering import intrinsics

pytestmark = pytest.mark.every_jax

ROOT = pathlib.Path(__file__).parents[2]


@pytest.fixture(scope="module")
def findings():
    command = [sys.executable, "-m", "tests.architecture.fresh_process"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_the_import_and_the_xla_backend_load_no_pallas_and_no_private_name(findings):
    assert (findings["on XLA"], findings["loaded"]) == ([0.5, 0.5], [])


def test_after_a_rename_xla_works_and_a_kernel_says_what_happened(findings):
    assert findings["XLA after a rename"] == [0]
    result, warning = findings["tile after a rename"]
    assert result == [1, 1]
    for message in (findings["kernel after a rename"], warning):
        assert f"JAX {jax.__version__} lacks a private name" in message
        assert "_ensure_fa" in message and "install a newer tilemax" in message


def test_pallas_gains_rules_for_our_primitives_and_nothing_else(findings):
    assert findings["changed"] == []
    assert findings["added"]
    assert [path for path in findings["added"] if not path[-1].startswith("tilemax_")] == []


def test_a_rewrite_that_finds_nothing_raises():
    with mlir.make_ir_context() as context, ir.Location.unknown():
        context.load_all_available_dialects()
        module = ir.Module.create()
        with (
            ir.InsertionPoint(module.body),
            pytest.raises(AssertionError, match="tilemax rewrites"),
        ):
            intrinsics.with_pinned_threads(lambda: None)()


def test_each_rewrite_of_generated_code_requires_a_match():
    rewriting = {"replace_all_uses_with", "replace_all_uses_except", "erase", "detach_from_parent"}
    checks = {}
    for path in (ROOT / "kernels").rglob("*.py"):
        for node in ast.parse(path.read_text()).body:
            calls = (x.func for x in ast.walk(node) if isinstance(x, ast.Call))
            called = {ast.unparse(x).rpartition(".")[2] for x in calls}
            if called & rewriting:
                checks[f"{path.name}:{node.lineno}"] = "require_match" in called
    assert checks and all(checks.values()), checks

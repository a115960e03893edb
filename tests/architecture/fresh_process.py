"""What only a process that has yet to import tilemax can show. It prints its findings as JSON."""

import importlib
import json
import pkgutil
import sys
import warnings

import jax
import jax.extend
import numpy as np

PALLAS = "jax._src.pallas", "jax.experimental.pallas", "jax.experimental.mosaic"
X = np.zeros((8, 1, 8), np.float32)


def on_xla(tilemax):
    """Lowers each family of operations with its gradient, and runs one."""

    def loss(x):
        mask, labels = tilemax.masks.causal(), np.zeros(x.shape[:-1], np.int32)
        y = tilemax.attention(x, x, x, mask=mask, score=lambda s, ix: s + ix.kv)
        y = tilemax.softmax(y, prologue=lambda x, ix: x * ix[0])
        return tilemax.cross_entropy(y, labels).sum()

    jax.jit(jax.grad(loss)).lower(X)
    jax.jit(tilemax.paged_attention).lower(*[X[None]] * 3, np.int32([[0]]), np.int32([2]))
    return tilemax.softmax(np.zeros(2, np.float32)).tolist()


def state_of_pallas():
    """Each global of its modules, attribute of their classes, and entry of their tables."""
    state = {}

    def enter(path, value, depth):
        state[path] = value
        members = vars(value) if isinstance(value, type) else value
        if depth and isinstance(value, dict | type):
            for key, member in list(members.items()):
                if not str(key).startswith("__") or isinstance(value, type):
                    enter((*path, str(key)), member, depth - 1)

    for name, module in list(sys.modules.items()):
        if name.startswith(PALLAS):
            enter((name,), vars(module), 3)
    return state


def main():
    by_jax = set(sys.modules)  # `jax.extend` brings a few of Pallas's definitions.
    import tilemax

    findings = {"on XLA": on_xla(tilemax)}
    needless = (*PALLAS, "tilemax.kernels.jax_internals.", "tilemax.reference", "flax")
    findings["loaded"] = [x for x in set(sys.modules) - by_jax if x.startswith(needless)]
    findings["loaded"] += sorted(by_jax & set(PALLAS[1:]))

    importlib.import_module("jax.experimental.pallas.mosaic_gpu")
    lowering = importlib.import_module("jax._src.pallas.mosaic_gpu.lowering")
    before, renamed = state_of_pallas(), lowering._ensure_fa
    del lowering._ensure_fa
    try:
        tilemax.softmax(X, backend="interpret")
    except ValueError as error:
        findings["kernel after a rename"] = str(error)
    with warnings.catch_warnings(record=True, action="always") as caught:
        findings["tile after a rename"] = [tilemax.tile.row_max(np.eye(2)).tolist()]
    findings["tile after a rename"] += [str(x.message) for x in caught]
    findings["XLA after a rename"] = tilemax.log_softmax(np.zeros(1, np.float32)).tolist()

    lowering._ensure_fa = renamed
    for module in pkgutil.walk_packages(tilemax.kernels.__path__, "tilemax.kernels."):
        importlib.import_module(module.name)
    after = state_of_pallas()
    findings["changed"] = [path for path, x in before.items() if after.get(path) is not x]
    findings["added"] = [path for path in after if path not in before and path[:-1] in before]
    print(json.dumps(findings))


if __name__ == "__main__":
    main()

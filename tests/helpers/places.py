"""Runs a function of tiles on ordinary arrays, and in a kernel such as a user would write."""

import jax
from jax.experimental.pallas import mosaic_gpu as plgpu

from tests.helpers.rows import assert_close

SHAPE = (64, 64)
SEMANTICS = [plgpu.LoweringSemantics.Warpgroup, plgpu.LoweringSemantics.Lane]


def as_kernel(fn, semantics=SEMANTICS[0], interpret=None):
    def run(*tiles):
        results, tree = jax.tree.flatten(jax.eval_shape(fn, *tiles))

        def body(*refs):
            loaded = [
                plgpu.load(ref, layout=plgpu.Layout.WGMMA, optimized=False)
                for ref in refs[: len(tiles)]
            ]
            for ref, result in zip(refs[len(tiles) :], jax.tree.leaves(fn(*loaded)), strict=True):
                store(ref, result)

        params = plgpu.CompilerParams(lowering_semantics=semantics)
        kernel = plgpu.kernel(body, out_type=results, compiler_params=params, interpret=interpret)
        return tree.unflatten(kernel(*tiles))

    return run


def store(ref, value):
    if hasattr(plgpu, "store"):
        plgpu.store(ref, value, optimized=False)
    else:
        ref[...] = value


def interpreted(fn):
    return jax.jit(as_kernel(fn, interpret=plgpu.InterpretGPUParams(detect_races=True)))


def compiled(fn):
    def run(*tiles):
        by_warpgroup, by_lane = (jax.jit(as_kernel(fn, each))(*tiles) for each in SEMANTICS)
        assert_close(by_lane, by_warpgroup)
        return by_warpgroup

    return run

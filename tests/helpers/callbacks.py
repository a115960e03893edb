"""Runs a callback's program in a kernel, one element to a thread, and has dtypes' edge values."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.pallas import mosaic_gpu as plgpu

from tilemax.kernels.callbacks.in_kernel import conversions
from tilemax.kernels.dispatch.backends import Choice
from tilemax.kernels.mosaic import launch, memory, registers
from tilemax.kernels.mosaic.indices import divide

THREADS = 128


def in_kernel(program, operands, values, shape, backend):
    """The results as registers hold them, but for booleans."""
    dtypes = [
        np.dtype(np.int32) if x == jnp.bool_ else conversions.register_dtype(x)
        for x in program.dtypes
    ]

    def body(inputs, outputs, _, __):
        tiling = plgpu.Tiling(((THREADS,), (32,), (1,)))
        layout = plgpu.Layout.TILED(tiling, warp_dims=(-3,), lane_dims=(-2,), vector_dim=-1)
        like = plgpu.layout_cast(jnp.zeros(THREADS, jnp.float32), layout)
        rest, index = registers.iota(like, 0) + launch.block_index() * THREADS, []
        for size in reversed(shape):
            rest, position = divide(rest, size)
            index.insert(0, position if position.ndim else registers.expand(position, like))

        def load(ref):
            if ref.ndim == len(shape):
                return memory.gather(ref, memory.address(ref, index))
            return lambda place: memory.gather(ref, memory.address(ref, [*index, place]))

        values, operands = [*map(load, inputs[0])], [*map(load, inputs[1])]
        tiles = program.in_kernel(like, values, dict(enumerate(index)), operands)
        for ref, tile in zip(outputs, tiles, strict=True):
            if tile.dtype == jnp.bool_:
                tile = conversions.convert(tile, new_dtype=ref.dtype)
            memory.scatter(ref, memory.address(ref, index), tile)

    def run(*inputs):
        inputs, blocks = jax.tree.map(conversions.loadable, inputs), math.prod(shape) // THREADS
        outputs = [jax.ShapeDtypeStruct(shape, dtype) for dtype in dtypes]
        memories = dict(inputs=inputs, outputs=outputs, accumulators=(), scratch=())
        return launch.launch(body, Choice(backend), name="test", blocks=blocks, **memories)[0]

    return [*map(np.asarray, jax.jit(run)(list(values), list(operands)))]


def edges(dtype):
    """Sixteen values. None is subnormal in float32, as XLA flushes those on a CPU."""
    dtype = np.dtype(dtype)
    if dtype == np.bool_:
        return np.arange(16) % 2 == 1
    if jnp.issubdtype(dtype, jnp.integer):
        low, high, bits = (int(getattr(jnp.iinfo(dtype), name)) for name in ("min", "max", "bits"))
        values = [
            0,
            1,
            2,
            3,
            7,
            -1,
            -2,
            -7,
            bits - 1,
            bits,
            bits + 1,
            low,
            low + 1,
            high,
            high // 2 + 2,
            2**32 + 5,
        ]
        wrapped = [(x - low) % 2**bits + low for x in values]
        return np.array(wrapped, "i8" if low else "u8").astype(dtype)
    limits = jnp.finfo(dtype)
    tiny = max(float(limits.smallest_subnormal), 2.0**-124 if limits.bits < 64 else 2.0**-1020)
    values = [
        0,
        -0.0,
        1,
        -1,
        0.5,
        -2.5,
        3,
        10,
        200,
        -465,
        2**31,
        tiny,
        float(limits.max),
        np.inf,
        -np.inf,
        np.nan,
    ]
    with np.errstate(all="ignore"):
        values = np.array(values).astype(dtype)
        # NaN has no sign that could be relied on.
        return np.where(np.isnan(values), values[-1], values)

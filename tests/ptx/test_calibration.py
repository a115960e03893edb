"""JAX's own Hopper kernels have run on hardware.

If they come out right here, the executor reads PTX as a GPU does.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas.ops.gpu import hopper_matmul_mgpu

from bench import attention_peers, compiled
from tests.helpers.attention import Case, assert_as_accurate, normal, qkv, value_and_cotangents
from tests.ptx.backend import executing

pytestmark = [pytest.mark.ptx, pytest.mark.compiles, pytest.mark.every_jax]


def test_attention_and_its_gradients():
    arrays = qkv(np.float16, 256, 256, heads=1)
    arrays = arrays[0] / np.float16(8), *arrays[1:]
    exact, plain = Case(lambda attention, *x: attention(*x, scale=1.0), *arrays).oracle
    (peer,) = attention_peers.jax_pallas(64, causal=False).values()
    with compiled.a_recent_cuda_runtime(), executing():
        theirs = value_and_cotangents(peer.fn, *arrays)
    assert_as_accurate(theirs, plain, exact, np.float16)


def test_matmul(monkeypatch):
    """Small integers make every sum exact."""
    monkeypatch.setattr(hopper_matmul_mgpu, "get_num_sms", lambda: 2)
    a, b = (
        np.round(normal(float, *shape) * 2).astype(np.float16) for shape in [(384, 256), (256, 256)]
    )
    config = hopper_matmul_mgpu.TuningConfig(
        tile_m=128, tile_n=64, tile_k=64, max_concurrent_steps=2
    )
    with executing():
        product = jax.jit(lambda a, b: hopper_matmul_mgpu.matmul(a, b, None, config))(a, b)
    np.testing.assert_array_equal(product, jnp.float16(np.float32(a) @ np.float32(b)))

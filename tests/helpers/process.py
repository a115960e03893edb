"""One of two processes of two CPU devices: `python -m tests.helpers.process <port> <number>`."""

import functools
import sys

import jax
import numpy as np
from jax._src.lib import _jax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import tilemax
from tests.helpers.attention import assert_close, qkv, quick_jit
from tests.helpers.meshes import with_gradients
from tilemax import masks, reference


def check(fn, arrays, expected, sharding):
    placed = [jax.make_array_from_callback(x.shape, sharding, x.__getitem__) for x in arrays]
    results = jax.tree.leaves(quick_jit(with_gradients(fn))(*placed))
    for ours, whole in zip(results, expected, strict=True):
        assert not ours.is_fully_addressable
        for shard in ours.addressable_shards:
            assert_close(shard.data, whole[shard.index], 1e-2)


def main(port, number):
    jax.config.update("jax_num_cpu_devices", 2)
    # JAX has no setting for this, and Gloo would listen wherever the machine's name points.
    collectives = _jax.make_gloo_tcp_collectives
    _jax.make_gloo_tcp_collectives = functools.partial(collectives, hostname="127.0.0.1")
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, 2, number, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    mesh, mask = Mesh(np.array(jax.devices()), ("all",)), masks.causal()
    arrays = qkv(np.float16, 16, 16, heads=4, kv_heads=4, size=16)
    expected = quick_jit(with_gradients(functools.partial(reference.attention, mask=mask)))(*arrays)
    expected = jax.tree.leaves(jax.device_get(expected))

    heads = functools.partial(tilemax.attention, mask=mask, backend="interpret")
    check(heads, arrays, expected, NamedSharding(mesh, P(None, None, "all")))
    ring = functools.partial(tilemax.ring_attention, axis_name="all", mask=mask, backend="xla")
    spec = P(None, "all")
    mapped = jax.shard_map(ring, mesh=mesh, in_specs=spec, out_specs=spec)
    check(mapped, arrays, expected, NamedSharding(mesh, spec))
    print(f"process {jax.process_index()} of {jax.process_count()} agrees")
    jax.distributed.shutdown()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

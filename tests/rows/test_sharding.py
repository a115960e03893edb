import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import tilemax
from tests.helpers.rows import REDUCTIONS, coins, input_for, normal
from tests.helpers.sharded_rows import agree_when_sharded, mesh

SHAPE = (8, 200)
ROWS, BOTH = P(("data", "model"), None), P("data", "model")


@pytest.fixture(params=["xla", "interpret"])
def backend(request):
    return request.param


def test_sharded_rows_exchange_nothing(backend):
    def call(library, x, where):
        softmax = library.softmax(x, where=where, prologue=lambda x, ix: x * (ix[0] + 1))
        return softmax, library.max(x, 1), library.for_each(lambda x, ix: jnp.sin(x) + ix[0], x)

    assert not agree_when_sharded(call, backend, [normal(SHAPE), coins(SHAPE)], [ROWS, ROWS])


@pytest.mark.parametrize(
    "op", ["softmax", "log_softmax", *(op for op in REDUCTIONS if "min" not in op)]
)
def test_a_sharded_reduced_axis_exchanges_only_statistics(op, backend):
    def call(library, x, where):
        return getattr(library, op)(x, 1, where=where)

    where = coins(SHAPE)
    where[0, :100] = where[1] = False  # A shard with nothing to see, and a whole row.
    sizes = agree_when_sharded(call, backend, [input_for(op, SHAPE), where], [BOTH, BOTH])
    assert sizes and max(sizes) <= SHAPE[0]


@pytest.mark.parametrize(
    ("op", "axis"), [("softmax", 1), ("max", None), ("argmin", None), ("sum", 0)]
)
@pytest.mark.parametrize(
    "specs", [[P(), P()], [P("data"), P("model")]], ids=["replicated", "sharded"]
)
def test_captured_arrays_are_read_at_global_indices(op, axis, specs, backend):
    def call(library, x, scale, shift):
        return getattr(library, op)(x, axis, prologue=lambda x, ix: x * scale[ix[0]] + shift[ix[1]])

    args = [normal(SHAPE), normal(8), normal(200, seed=1)]
    # A replicated vector's gradient is made in pieces, and has to be put together.
    allowed = ["all-reduce", "all-gather"] if specs[0] == P() else ["all-reduce"]
    sizes = agree_when_sharded(call, backend, args, [BOTH, *specs], allowed=allowed)
    assert max(sizes) <= SHAPE[1]


def test_positions_found_in_plain_jax_are_sharded_as_their_rows():
    def positions(x):
        def loss(x):
            return tilemax.cross_entropy(x, np.arange(8), aux=["argmax"])

        (_, found), _ = jax.jvp(loss, (x,), (x,))
        return found["argmax"], tilemax.argmax(x.astype(jnp.int32), 1)

    x = np.round(1000 * normal((8, 1100)))
    with jax.set_mesh(mesh()):
        for found in jax.jit(positions)(jax.device_put(x, BOTH)):
            assert found.sharding.spec == P("data")
            np.testing.assert_array_equal(found, x.argmax(1))


def test_vmap_over_a_sharded_axis(backend):
    def call(library, x):
        return jax.vmap(library.log_softmax)(x)

    assert max(agree_when_sharded(call, backend, [normal(SHAPE)], [BOTH])) <= SHAPE[0]


def test_inside_shard_map_with_its_checks_on(backend):
    def call(library, x, shift):
        softmax = library.softmax(x, prologue=lambda x, ix: x + shift[ix[1]])
        return (
            softmax,
            library.logsumexp(x, 1, keepdims=True),
            library.for_each(lambda x, y, ix: x * y, x, shift),
        )

    def wrap(f):
        return jax.shard_map(f, in_specs=(ROWS, P()), out_specs=ROWS)

    assert (
        max(agree_when_sharded(call, backend, [normal(SHAPE), normal(200)], [ROWS, P()], wrap=wrap))
        == SHAPE[1]
    )


def test_the_sharded_kernels_lower_for_cuda():
    x = jax.ShapeDtypeStruct((64, 50258), jnp.bfloat16, sharding=NamedSharding(mesh(), BOTH))
    gradient = jax.jit(
        jax.grad(lambda x: tilemax.log_softmax(x, backend="pallas").astype(jnp.float32).sum())
    )
    text = gradient.trace(x).lower(lowering_platforms=("cuda",)).as_text()
    assert "mosaic_gpu" in text and "tensor<32x25129xbf16>" in text and "all_gather" not in text

"""Runs an operation on four devices, and reads what the compiled program sends between them."""

import functools
import math
import re

import jax
from jax.sharding import AxisType, NamedSharding

from tests.helpers.rows import On, assert_close, with_gradients
from tilemax import reference

_COLLECTIVE = re.compile(
    r"= (.*?) (all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)(?:-start)?\("
)


def mesh():
    types = (AxisType.Explicit,) * 2
    return jax.make_mesh((2, 2), ("data", "model"), types, devices=jax.devices("cpu"))


def collectives(program):
    """The kind of each, and the number of elements in each array that it moves."""
    return [
        (kind, math.prod(map(int, filter(None, shape.split(",")))))
        for types, kind in _COLLECTIVE.findall(program.as_text())
        for shape in re.findall(r"\[([\d,]*)\]", types)
    ]


def agree_when_sharded(call, backend, args, specs, *, wrap=lambda f: f, allowed=("all-reduce",)):
    """`call(library, *args)` gives one device's values and gradients.

    Returns the sizes of its collectives.
    """
    expected = jax.jit(with_gradients(functools.partial(call, reference)))(*args)
    with jax.set_mesh(mesh()):
        placed = [
            jax.device_put(x, NamedSharding(mesh(), spec))
            for x, spec in zip(args, specs, strict=True)
        ]
        ours = with_gradients(wrap(functools.partial(call, On(backend))))
        program = jax.jit(ours).lower(*placed).compile()
        assert_close(program(*placed), expected)
    moved = collectives(program)
    assert {kind for kind, _ in moved} <= set(allowed)
    return [size for _, size in moved]

"""Compiles for four H100s that are not here.

It runs in a child process, as the first architecture sticks.
"""

import functools
import os
import re

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import tilemax
from bench import compiler
from tests.helpers.meshes import with_gradients
from tilemax import masks
from tilemax.kernels.dispatch import gpus

_EVENT = re.compile(r" (all-[\w-]+|collective-permute[\w-]*|conditional)\(|(mosaic_gpu)_v")


def _schedules(fn, shape, sharding):
    """Each computation's collectives, conditionals and kernels, if it has any, in running order."""
    x = jax.ShapeDtypeStruct(shape, jnp.bfloat16, sharding=sharding)
    text = jax.jit(with_gradients(fn)).lower(x, x, x).compile().as_text()
    events = ([*map("".join, _EVENT.findall(computation))] for computation in text.split("\n}\n"))
    return [x for x in events if x]


def schedules():
    os.environ["PATH"] = f"{compiler.tools()}{os.pathsep}{os.environ['PATH']}"
    devices = np.array(compiler.absent_devices(gpus.HOPPER, 4))
    options = dict(mask=masks.causal(), backend="pallas")
    heads = NamedSharding(Mesh(devices.reshape(2, 2), ("data", "model")), P("data", None, "model"))
    sequence = NamedSharding(Mesh(devices, ("seq",)), P(None, "seq"))
    ring = jax.shard_map(
        functools.partial(tilemax.ring_attention, axis_name="seq", **options),
        mesh=sequence.mesh,
        in_specs=sequence.spec,
        out_specs=sequence.spec,
    )
    return {
        "automatic": _schedules(
            functools.partial(tilemax.attention, **options), (2, 256, 2, 64), heads
        ),
        "ring": _schedules(ring, (1, 4 * 8192, 16, 64), sequence),
    }

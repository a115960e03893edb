"""The sizes of a call, which shrink for the checks, and the work that they imply."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from bench.cases import Scale, Work, size_in_bytes


class Shape(NamedTuple):
    """The sizes of an attention call. The defaults are a training step of Llama 3 8B."""

    batch: int = 4
    queries: int = 4096
    keys: int = 4096
    heads: int = 32
    kv_heads: int = 8
    width: int = 128
    value_width: int = 128
    dtype: Any = jnp.bfloat16

    @classmethod
    def at(cls, scale: Scale, **sizes: Any) -> "Shape":
        """Returns these sizes, cut down to the scale.

        By default, keys match queries and Dv matches D.
        """
        given = cls(**sizes)
        shape = cls(**{"keys": given.queries, "value_width": given.width} | sizes)
        batch, tokens, heads = map(min, scale.largest_call, (shape.batch, shape.keys, shape.heads))
        kv_heads = max(1, shape.kv_heads * heads // shape.heads)
        return cls(batch, min(shape.queries, tokens), tokens, heads, kv_heads, *shape[-3:])

    @property
    def logits(self) -> int:
        return self.batch * self.heads * self.queries * self.keys

    @property
    def qkv(self) -> tuple[jax.ShapeDtypeStruct, ...]:
        q = self.batch, self.queries, self.heads, self.width
        k, v = ((self.batch, self.keys, self.kv_heads, n) for n in (self.width, self.value_width))
        return tuple(jax.ShapeDtypeStruct(shape, self.dtype) for shape in (q, k, v))

    def work(self, direction: str, visible: float) -> Work:
        """Returns the work of two forward and five backward matmuls over the `visible` logits."""
        q, k, v = self.qkv
        moved = size_in_bytes(q, k, v) + size_in_bytes(q) * self.value_width // self.width
        passes, on_keys, on_values = {"forward": (1, 1, 1), "both": (3, 4, 3)}[direction]
        depth = on_keys * self.width + on_values * self.value_width
        return Work(passes * moved, round(2 * self.logits * visible * depth))

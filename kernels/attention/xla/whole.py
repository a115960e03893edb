"""All of a problem's logits at once, for callers that must hand them to other code."""

import jax
import jax.numpy as jnp

from tilemax.kernels.attention.plan.problem import Problem
from tilemax.kernels.attention.xla.blocks import Block
from tilemax.kernels.transforms.settings import relaxed_promotion


@relaxed_promotion()
def logits(problem: Problem) -> tuple[jax.Array, jax.Array]:
    """Returns the logits, `(*B, H, T, S)`, and which of them are visible."""
    if 0 in problem.sizes:
        return jnp.zeros(problem.sizes, problem.dtype), jnp.zeros(problem.sizes, bool)
    block = Block(problem, problem.lengths, (0, 0))
    visible = jnp.broadcast_to(block.visible(), problem.sizes)
    # Queries and keys that are in no visible pair may hold NaN.
    q = block.matrices(jnp.where(visible.any(-1).mT[..., None], problem.q, 0))
    k = jnp.where(block.stacked(visible).any(-2)[..., None], block.matrices(problem.k), 0)
    products = block.for_heads(q, k, transposed=True)
    scores = block.scores(products, block.operands(problem.score), masked=True)
    return scores * problem.rules.factor, visible

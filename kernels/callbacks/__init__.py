"""Users' elementwise callbacks: masks, scores, prologues and the functions given to `for_each`.

A callback is traced on scalars and split in two. XLA first computes the parts that vary along only
one side of a tile, such as `slopes[ix.head]`. Their results are the *operands*, and JAX's autodiff
carries gradients from them back to the captured arrays. The rest is a `Program`, which the kernels
evaluate on tiles and the XLA backend on blocks.
"""

from tilemax.kernels.callbacks.in_kernel.elementwise import Operand
from tilemax.kernels.callbacks.program import Program
from tilemax.kernels.callbacks.splitting import split

__all__ = ["Operand", "Program", "split"]

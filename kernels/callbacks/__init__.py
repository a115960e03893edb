"""Users' elementwise callbacks: masks, scores, prologues and the functions given to `for_each`.

A callback is traced on scalars and split in two. What looks up captured arrays along one side of a
tile is computed beforehand by XLA, whose autodiff carries gradients back to those arrays. The rest
is a `Program`, which XLA evaluates on blocks and the kernels on tiles.
"""

from tilemax.kernels.callbacks.in_kernel.elementwise import Operand
from tilemax.kernels.callbacks.program import Program
from tilemax.kernels.callbacks.splitting import split

__all__ = ["Operand", "Program", "split"]

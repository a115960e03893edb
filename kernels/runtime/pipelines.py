"""The barrier protocols between warpgroups. Each type is made as scratch, and reaches the kernel holding refs.

A wait on a barrier tells only that its phase has flipped, so no thread may fall two phases behind. In every protocol
here, a barrier's next phase needs an arrival, direct or not, from each thread that waits on it.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from tilemax.kernels.runtime import barriers, launch, memory
from tilemax.kernels.runtime.indices import divide
from tilemax.kernels.runtime.panels import Matrix


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Ring:
    """Slots of shared memory that are filled and read in order. Use number `n` of the ring takes slot `n % slots`."""

    buffer: Any
    filled: Any
    emptied: Any

    @classmethod
    def of(cls, buffer: Any, *, arrivals: int, readers: int) -> "Ring":
        """`arrivals` fill a slot, and that many warpgroups read it."""
        slots = buffer.shape[0]
        return cls(buffer, *(plgpu.Barrier(num_arrivals=n, num_barriers=slots) for n in (arrivals, readers)))

    def slot(self, n: Any) -> jax.Array:
        return divide(n, self.buffer.shape[0])[1]

    def open(self) -> None:
        """Each reader calls this first, so that the first use of a slot needs no special case."""
        for slot in range(self.buffer.shape[0]):
            plgpu.barrier_arrive(self.emptied.at[slot])

    def claim(self, n: Any) -> Matrix:
        """Waits until the slot may be overwritten, by copies that arrive on `filled`."""
        return self._after(self.emptied, n)

    def wait(self, n: Any) -> Matrix:
        return self._after(self.filled, n)

    def _after(self, slots: Any, n: Any) -> Matrix:
        lap, slot = divide(n, self.buffer.shape[0])
        barriers.wait_for_phase(slots, slot, lap)
        return Matrix.of(self.buffer, slot)

    def release(self, n: Any) -> None:
        """Products that read the slot must have finished, and what the reader wrote to it must be committed."""
        plgpu.barrier_arrive(self.emptied.at[self.slot(n)])


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SelfServedRing(Ring):
    """A ring that its readers fill themselves, so a slot is free once they have all come to claim it."""

    readers: int = dataclasses.field(metadata=dict(static=True))

    @classmethod
    def of(cls, buffer: Any, *, arrivals: int, readers: int) -> "Ring":
        return cls(buffer, plgpu.Barrier(num_arrivals=arrivals, num_barriers=buffer.shape[0]), None, readers)

    def open(self) -> None:
        pass

    def claim(self, n: Any) -> Matrix:
        meet(self.readers)
        return Matrix.of(self.buffer, self.slot(n))

    def release(self, n: Any) -> None:
        pass


def meet(warpgroups: int) -> None:
    """Waits for the other computing warpgroups."""
    barriers.meet(0, warpgroups)


@dataclasses.dataclass(frozen=True)
class Turns:
    """Has warpgroups start their products in rotation, so that the tensor cores work for one while another does not."""

    warpgroups: int
    own: jax.Array

    def open(self) -> None:
        pl.when(self.own == self.warpgroups - 1)(self.hand_on)

    def take(self) -> None:
        barriers.meet(1 + self.own, 2)

    def hand_on(self) -> None:
        barriers.meet(1 + divide(self.own + 1, self.warpgroups)[1], 2, wait=False)

    def close(self) -> None:
        """Takes the last turn that was handed on, so that the block leaves no barrier half full."""
        pl.when(self.own == 0)(self.take)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Tickets:
    """Tells all warpgroups of a block the number that one of them drew from a counter shared by the grid."""

    ring: Ring

    @classmethod
    def of(cls, warpgroups: int) -> "Tickets":
        return cls(Ring.of(plgpu.SMEM((1,), jnp.int32), arrivals=1, readers=warpgroups))

    def draw(self, n: jax.Array, counter: Any) -> None:
        self.ring.claim(n)
        memory.take_ticket(counter, self.ring.buffer, jnp.int32(0))
        plgpu.barrier_arrive(self.ring.filled.at[0])

    def read(self, n: jax.Array) -> jax.Array:
        self.ring.wait(n)
        number = memory.gather(self.ring.buffer, [])
        self.ring.release(0)
        return number


def for_each_item(
    items: int, blocks: int, body: Callable[..., jax.Array], ticket: Callable[[jax.Array], jax.Array] | None = None
) -> None:
    """Goes through this block's items: its own index, and then every `blocks`-th or the next that is not taken.

    `body(item, items before, steps before)` returns the new count of steps.
    """
    start: tuple[jax.Array, ...] = launch.block_index(), jnp.int32(0), jnp.int32(0)
    if blocks >= items:
        body(*start)
        return

    def advance(state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        steps, (item, number, _) = body(*state), state
        return blocks + (item if ticket is None else ticket(number)), number + 1, steps

    lax.while_loop(lambda state: state[0] < items, advance, start)

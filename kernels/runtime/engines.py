"""How a kernel multiplies and copies: the part of an algorithm that differs between generations of GPU."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from tilemax.kernels.runtime import launch, memory, panels, pipelines, portable, registers
from tilemax.kernels.runtime.panels import Matrix
from tilemax.kernels.runtime.pipelines import Ring, SelfServedRing

# By the number of computing warpgroups, the registers for each of their threads and for the loader's. They add up to
# what the block is launched with. A single one has all it can use from the start.
REGISTERS = {2: (240, 24), 3: (160, 32)}


class Hopper:
    """wgmma and TMA. Both are asynchronous, and one more warpgroup does nothing but start the copies."""

    has_loader = True
    adds_transposed = False
    copy_in = staticmethod(panels.copy_in)
    copy_slot_in = staticmethod(memory.copy_slot_in)
    write = staticmethod(panels.write)
    matmul = staticmethod(panels.matmul)
    finish = staticmethod(panels.finish)
    # Makes what this warpgroup wrote to shared memory visible to its products and copies.
    commit = staticmethod(plgpu.commit_smem)

    def __init__(self, warpgroups: int) -> None:
        self.warpgroups = warpgroups

    def ring(self, buffer: Any, copies: int = 1) -> Ring:
        """The scratch for slots that this many copies fill."""
        return Ring.of(buffer, arrivals=copies, readers=self.warpgroups)

    def share(self) -> None:
        """Commits, and waits until the other computing warpgroups have."""
        self.commit()
        pipelines.meet(self.warpgroups)

    def divide_roles(self, compute: Callable[[jax.Array], None], load: Callable[[], None]) -> None:
        def with_registers(role: Callable[[], None], number: int, action: Any) -> Callable[[], None]:
            def run() -> None:
                if self.warpgroups in REGISTERS:
                    plgpu.set_max_registers(REGISTERS[self.warpgroups][number], action=action)
                role()

            return run

        computes = launch.warpgroup_index() < self.warpgroups
        lax.cond(
            computes,
            with_registers(lambda: compute(launch.warpgroup_index()), 0, "increase"),
            with_registers(load, 1, "decrease"),
        )

    def staging(self, rows: int, columns: int, dtype: Any) -> Any:
        """The scratch that `store` needs for tiles of this size."""
        return panels.buffer(self.warpgroups, rows, columns, dtype)

    def own(self, staging: Any, warpgroup: jax.Array) -> Any:
        return Matrix.of(staging, warpgroup)

    def store(
        self, values: jax.Array, staging: Any, array: Any, corner: Sequence[Any], *, whole: bool, add: bool = False
    ) -> None:
        """Starts writing or adding a tile to `array[batch, row:, head, column:]`, by way of shared memory.

        Unless the tile is promised to fit `whole`, it is clipped.
        """
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        panels.write(staging, values)
        plgpu.commit_smem()
        panels.copy_out(staging, array, corner, add=add)

    def drain(self, *, landed: bool = False) -> None:
        """Waits until the stores have left shared memory, or until they have `landed`."""
        plgpu.wait_smem_to_gmem(0, wait_read_only=not landed)


class Portable:
    """`mma.sync` and `cp.async`, which every GPU from Ampere on has. The computing threads start the copies."""

    has_loader = False
    # A product's rows are spread over more lanes than its columns, so only then do a warp's adds fill whole sectors.
    adds_transposed = True
    write = staticmethod(portable.write)
    matmul = staticmethod(portable.matmul)

    def __init__(self, warpgroups: int) -> None:
        self.warpgroups = warpgroups
        self.copy_in = functools.partial(portable.copy_in, warpgroups=warpgroups)
        self.copy_slot_in = functools.partial(portable.copy_slot_in, warpgroups=warpgroups)

    def ring(self, buffer: Any, copies: int = 1) -> Ring:
        return SelfServedRing.of(buffer, arrivals=copies * self.warpgroups, readers=self.warpgroups)

    def divide_roles(self, compute: Callable[[jax.Array], None], load: Callable[[], None]) -> None:
        compute(launch.warpgroup_index())

    def finish(self, product: jax.Array, *, later: int = 0) -> jax.Array:
        return product

    def share(self) -> None:
        pipelines.meet(self.warpgroups)

    commit = share

    def staging(self, rows: int, columns: int, dtype: Any) -> None:
        return None

    def own(self, staging: None, warpgroup: jax.Array) -> None:
        return None

    def store(
        self, values: jax.Array, staging: Any, array: Any, corner: Sequence[Any], *, whole: bool, add: bool = False
    ) -> None:
        """Straight from registers. A tile to `add` comes transposed."""
        batch, row, head, column = corner
        rows, columns = (
            registers.expand(registers.count_along(axis, values.shape[axis], start), values, axis)
            for axis, start in zip((1, 0) if add else (0, 1), (row, column), strict=True)
        )
        address = memory.address(array, (batch, rows, head, columns))
        inside = whole or (rows < array.shape[1]) & (columns < array.shape[3])
        if add:
            memory.scatter_add(array, address, values, where=inside)
        else:
            memory.scatter(array, address, values, where=inside, vector=(1, 2))

    def drain(self, *, landed: bool = False) -> None:
        """A thread's accesses to one address keep their order."""


Engine = Hopper | Portable


class Products:
    """Keeps count, while straight-line code is traced, of the products that it has in flight."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.in_flight: list[jax.Array] = []
        self.finished: list[tuple[jax.Array, jax.Array]] = []

    def start(self, a: Matrix | jax.Array, b: Matrix, onto: jax.Array | None = None) -> jax.Array:
        self.in_flight.append(self.engine.matmul(a, b, None if onto is None else self.finish(onto)))
        return self.in_flight[-1]

    def finish(self, product: jax.Array) -> jax.Array:
        """A tile that was not started here is ready as it is."""
        # Products end in order, and ptxas serializes them all unless it is shown a wait for each.
        while any(product is x for x in self.in_flight):
            oldest = self.in_flight.pop(0)
            self.finished.append((oldest, self.engine.finish(oldest, later=len(self.in_flight))))
        return next((result for started, result in self.finished if started is product), product)

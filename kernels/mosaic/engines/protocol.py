"""What a kernel may ask of an engine. It never asks which one it has."""

from collections.abc import Callable, Iterable, Sequence
from typing import ClassVar, NamedTuple, Protocol, Self

import jax
from jax.typing import DTypeLike

from tilemax.kernels.mosaic.barriers import Barriers
from tilemax.kernels.mosaic.indices import Index
from tilemax.kernels.mosaic.memory import Address, Ref
from tilemax.kernels.mosaic.panels import Matrix, Shape
from tilemax.kernels.mosaic.pipelines import Ring

Array = jax.Array


class Corner(NamedTuple):
    """Where a tile starts in a global array of shape (batch, rows, heads, columns)."""

    batch: Index
    row: Index
    head: Index
    column: Index = 0


class Engine(Protocol):
    """Products have one register layout on all engines, so the code between them is shared."""

    # Whether products and copies go on while the threads do other work.
    asynchronous: ClassVar[bool]
    # A factor in shared memory starts at a multiple of this many columns.
    column_step: ClassVar[int]

    # Sizes, for policies and launches.

    @property
    def block_warpgroups(self) -> int:
        """Those that compute, and any that only load."""

    @property
    def registers(self) -> int:
        """For each thread that computes."""

    def sparing_registers(self) -> Self:
        """The same engine, which spends a few instructions in a loop to keep fewer registers."""
        return self

    def blocks(self, items: int, multiprocessors: int) -> int:
        """How many blocks should share this many items of work."""

    def staging_bytes(self, tile_bytes: int) -> int:
        """The shared memory that `staging` takes."""

    def size_to_add_to(self, size: Shape, tile: Shape) -> Shape:
        """The rows and columns to give an array of this `size`, to which such tiles are added."""

    # Scratch.

    def ring(self, buffer: Ref, copies: int = 1) -> Ring:
        """For slots that this many copies fill."""

    def loader_ring(self, buffer: Ref, copies: int) -> Ring:
        """The same, for slots that only `widen` reads."""

    def staging(self, rows: int, columns: int, dtype: DTypeLike) -> Ref | None:
        """What `store` needs for tiles of this size, with a slot for each warpgroup."""

    def own(self, staging: Ref | None, warpgroup: Index) -> Matrix | None:
        return None if staging is None else Matrix.of(staging, warpgroup)

    # Who loads.

    def divide_roles(
        self,
        compute: Callable[[Array], None],
        load: Callable[[], None],
        *,
        busy_loader: bool = False,
    ) -> None:
        """Runs `compute(warpgroup)`, and `load()` if a warpgroup is set aside for that.

        A `busy_loader` does more than start copies, and needs registers for it.
        """

    def refill(self, load: Callable[[], None]) -> None:
        """Marks where the computing threads start a load, if no warpgroup is set aside for it."""

    def copy_in(
        self, array: Ref, corner: Corner, matrix: Matrix, filled: Barriers, n: Index
    ) -> None:
        """Starts a copy for each term, with zeros past the array's edges, for `filled[n]`."""

    def copy_slot_in(
        self, array: Ref, address: Address, buffer: Ref, filled: Barriers, slot: Index
    ) -> None:
        """The same for contiguous elements, to all of `buffer[slot]`."""

    def widen(self, source: Matrix, target: Matrix, filled: Barriers) -> None:
        """For the loader: fills a slot with 8-bit numbers as 16-bit ones. It counts as a copy."""

    # Products.

    def matmul(
        self, a: Matrix | Array, b: Matrix, onto: Array | None = None, *, steady: bool = False
    ) -> Array:
        """Starts `onto + a @ b` in float32. The result and both factors are in use until `finish`.

        `steady` says that `a` is the same all through a loop.
        """

    def finish(self, product: Array, *, later: int = 0) -> Array:
        """Waits for a product, leaving in flight the `later` ones that were started after it."""

    def start_each(self, starts: Sequence[Callable[[], Array]], counter: Array) -> Iterable[Array]:
        """Starts products that are stored one by one: all now, or each when it is asked for."""

    def factors_to_add(self, a: Matrix, b: Matrix) -> tuple[Matrix, Matrix]:
        """Those whose product is `a @ b` the way round that `store` adds it."""

    # Results.

    def write(self, matrix: Matrix, values: Array) -> None:
        """As `panels.write`."""

    def commit(self) -> None:
        """Orders this warpgroup's accesses to shared memory before later products and copies."""

    def share(self) -> None:
        """Commits, and waits until the other computing warpgroups have."""

    def store(
        self,
        values: Array,
        staging: Matrix | None,
        array: Ref,
        corner: Corner,
        *,
        whole: bool,
        add: bool = False,
    ) -> None:
        """Starts writing or adding a tile, which is clipped unless it is promised to fit `whole`.

        If `staging` is transposed, or there is none and it is added, so is the tile.
        """

    def drain(self, *, landed: bool = False) -> None:
        """Waits until the stores have left shared memory, or until they have `landed`."""


class Products:
    """Keeps count, while straight-line code is traced, of the products that it has in flight."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.in_flight: list[Array] = []
        self.finished: list[tuple[Array, Array]] = []

    def start(self, a: Matrix | Array, b: Matrix, onto: Array | None = None) -> Array:
        self.in_flight.append(self.engine.matmul(a, b, None if onto is None else self.finish(onto)))
        return self.in_flight[-1]

    def finish(self, product: Array) -> Array:
        """A tile that was not started here is ready as it is."""
        # Products end in order, and ptxas serializes them all unless it is shown a wait for each.
        while any(product is x for x in self.in_flight):
            oldest = self.in_flight.pop(0)
            self.finished.append((oldest, self.engine.finish(oldest, later=len(self.in_flight))))
        return next((result for started, result in self.finished if started is product), product)

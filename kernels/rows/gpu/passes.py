"""The three row kernels. Each reads its operands once."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from tilemax.kernels.dispatch.backends import Choice
from tilemax.kernels.mosaic import launch, registers
from tilemax.kernels.rows.elements import Arrays, Coefficients, Finish, Terms
from tilemax.kernels.rows.gpu import exchange
from tilemax.kernels.rows.gpu.threads import Threads, Tile
from tilemax.kernels.rows.plan.policy import Tiling
from tilemax.kernels.rows.plan.problem import Problem
from tilemax.kernels.tile.reducers import Reducer
from tilemax.kernels.tile.summaries import Statistics, Summary


@dataclasses.dataclass(frozen=True)
class Pass:
    name: str
    choice: Choice
    problem: Problem
    tiling: Tiling

    def reduce(self, operands: Arrays, summary: Summary, terms: Terms) -> Statistics:
        """The statistics of each split of each row, with the splits along a new first axis."""

        def body(refs: Any, partials: Any, _: Any, boxes: Any) -> None:
            threads = Threads(self.problem, self.tiling)

            def summarize(step: Any) -> Statistics:
                return threads.visit(
                    refs, step, lambda tile: summary.merge([terms(tile)], threads.own)
                )

            def advance(step: jax.Array, so_far: Statistics) -> Statistics:
                return summary.merge([so_far, summarize(step)], Reducer())

            if self.tiling.steps == 1:
                own = summarize(0)
            else:
                empty = map(jnp.asarray, summary.empty, exchange.dtypes(summary))
                own = lax.fori_loop(
                    0,
                    self.tiling.steps,
                    advance,
                    tuple(registers.expand(x, threads.like) for x in empty),
                )
            with exchange.merged(summary, own, threads, boxes) as statistics:
                for ref, values in zip(partials, statistics, strict=True):
                    threads.store_statistic(ref, values)

        return tuple(self._launch(body, "reduce", operands, self._statistics(summary), summary))

    def map(self, operands: Arrays, finish: Finish, dtypes: Sequence[Any]) -> Arrays:
        def body(refs: Any, outputs: Any, *_: Any) -> None:
            def write(tile: Tile) -> None:
                for ref, values in zip(outputs, finish(tile), strict=True):
                    tile.store(ref, values)

            Threads(self.problem, self.tiling).visit(refs, 0, write)

        return self._launch(body, "map", operands, self._results(dtypes), None)

    def resident(
        self,
        operands: Arrays,
        summary: Summary,
        terms: Terms,
        coefficients: Coefficients,
        finish: Finish,
        dtypes: Sequence[Any],
        keep_statistics: bool,
        recompute: bool,
    ) -> tuple[Arrays, Statistics]:
        """A reduction and a map in one, with the row in registers in between.

        To `recompute` saves registers, so that a multiprocessor has room for more of the larger
        blocks.
        """

        def body(refs: Any, outputs: Any, _: Any, boxes: Any) -> None:
            threads = Threads(self.problem, self.tiling)
            tile = Tile(threads, refs)
            own = summary.merge([terms(tile)], threads.own)
            with exchange.merged(summary, own, threads, boxes) as statistics:
                if recompute and self.tiling.warpgroups > 1:
                    tile.start_over(statistics[0])
                results = finish(tile, *map(threads.own.spread, coefficients(statistics, own)))
                for ref, values in zip(outputs[0], results, strict=True):
                    tile.store(ref, values)
                for ref, values in zip(outputs[1], statistics, strict=False):
                    threads.store_statistic(ref, values)

        outputs = self._results(dtypes), self._statistics(summary) if keep_statistics else []
        results, statistics = self._launch(body, "resident", operands, outputs, summary)
        return results, tuple(x[0] for x in statistics)

    def _results(self, dtypes: Sequence[Any]) -> list[jax.ShapeDtypeStruct]:
        return [jax.ShapeDtypeStruct(self.problem.shape, dtype) for dtype in dtypes]

    def _statistics(self, summary: Summary) -> list[jax.ShapeDtypeStruct]:
        shape = (self.tiling.splits, *self.problem.reduced_shape)
        return [jax.ShapeDtypeStruct(shape, dtype) for dtype in exchange.dtypes(summary)]

    def _launch(
        self, body: Any, kind: str, operands: Arrays, outputs: Any, summary: Summary | None
    ) -> Any:
        return launch.launch(
            body,
            self.choice,
            name=f"{self.name}_{kind}",
            inputs=list(operands),
            outputs=outputs,
            accumulators=(),
            scratch=[]
            if summary is None
            else exchange.mailboxes(summary, self.problem, self.tiling),
            blocks=self.tiling.groups(self.problem) * self.tiling.splits,
            warpgroups=self.tiling.warpgroups,
            cluster=self.tiling.cluster,
        )[0]

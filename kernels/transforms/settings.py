"""Captures the JAX settings on which our traced code depends, and shields it from the others."""

import concurrent.futures
import contextlib
import dataclasses
from collections.abc import Callable, Iterator

import jax


@contextlib.contextmanager
def relaxed_promotion() -> Iterator[None]:
    """Keeps our own arithmetic independent of the caller's promotion rules."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


@dataclasses.dataclass(frozen=True)
class Settings:
    """The JAX settings that change the code which an operation traces."""

    x64: bool
    matmul_precision: str | None

    @classmethod
    def current(cls) -> "Settings":
        return cls(jax.enable_x64.value, jax.default_matmul_precision.value)

    def apart[Result](self, fn: Callable[[], Result]) -> Result:
        """Runs `fn` under these settings alone, outside any trace, mesh or named axis.

        It uses a new thread, because JAX keeps that state for each thread.
        """

        def run() -> Result:
            with (
                jax.enable_x64(self.x64),
                jax.default_matmul_precision(self.matmul_precision),
                relaxed_promotion(),
                # These undo what a program may have set for all its threads.
                jax.set_mesh(None),
                jax.default_device(None),
                jax.transfer_guard("allow"),
                jax.debug_nans(False),
                jax.debug_infs(False),
            ):
                return fn()

        with concurrent.futures.ThreadPoolExecutor(1) as thread:
            return thread.submit(run).result()


def at_trace_time[Result](fn: Callable[[], Result]) -> Result:
    """Runs `fn` at once, even while a function is being traced, to compute a constant."""
    return Settings.current().apart(fn)

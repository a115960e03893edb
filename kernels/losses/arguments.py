"""Checks the arguments that both losses take, and weighs a row's quantities into its loss."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tilemax.kernels import callbacks
from tilemax.kernels.losses.operation import Quantity
from tilemax.kernels.rows import arguments

_AUX = ("lse", "entropy", "argmax")
_RANGES: dict[str, tuple[str, Callable[[float], bool]]] = {
    "soft_cap": ("positive and finite", lambda x: 0 < x < np.inf),
    "temperature": ("positive and finite", lambda x: 0 < x < np.inf),
    "label_smoothing": ("between 0 and 1", lambda x: 0 <= x <= 1),
    "z_loss": ("finite", math.isfinite),
}


def floats(value: Any, argument: str) -> jax.Array:
    x = arguments.inexact(value, argument)
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise TypeError(f"{argument} must be real, got {x.dtype}")
    if x.ndim == 0:
        raise ValueError(f"{argument} must have at least one axis, got a scalar")
    return x


@dataclasses.dataclass(frozen=True)
class Targets:
    labels: jax.Array  # int32, and -1 where out of range.
    where: jax.Array | None

    @classmethod
    def checked(cls, labels: Any, where: Any, shape: tuple[int, ...], classes: int) -> "Targets":
        if (
            isinstance(labels, np.ndarray | np.generic)
            and labels.dtype.kind in "iu"
            and labels.itemsize == 8
        ):
            # Without x64, JAX would wrap them around.
            labels = np.clip(labels.astype(np.int64), -1, classes)
        labels = arguments.array(labels, "labels")
        if not jnp.issubdtype(labels.dtype, jnp.integer):
            raise TypeError(f"labels must be integer class indices, got {labels.dtype}")
        if labels.shape != shape:
            raise ValueError(
                f"labels must have shape {shape}, one for each row, got shape {labels.shape}"
            )
        if where is not None:
            if (given := arguments.array(where, "where").shape) != shape:
                raise ValueError(f"where must have the shape of labels, {shape}, got shape {given}")
            where = arguments.mask(where, shape)
        labels = labels.astype(jnp.int32) if labels.dtype.itemsize < 4 else labels
        return cls(
            jnp.where((labels >= 0) & (labels < classes), labels.astype(jnp.int32), -1), where
        )


@dataclasses.dataclass(frozen=True)
class Options:
    """Each number is a Python float, or a scalar array if it is traced."""

    soft_cap: Any
    temperature: Any
    label_smoothing: Any
    z_loss: Any
    aux: tuple[Quantity, ...]

    @classmethod
    def checked(cls, dtype: Any, aux: Any, **numbers: Any) -> "Options":
        names: Any = [aux] if isinstance(aux, str) else aux
        if not isinstance(names, Sequence) or any(name not in _AUX for name in names):
            raise ValueError(f"aux must be a sequence of names from {_AUX}, got {aux!r}")
        return cls(
            **{name: _scalar(value, name, dtype) for name, value in numbers.items()},
            aux=tuple(names),
        )

    @property
    def quantities(self) -> tuple[Quantity, ...]:
        needed: dict[Quantity, bool] = {
            "nll": True,
            "lse": _on(self.z_loss),
            "uniform": _on(self.label_smoothing),
        }
        return tuple(sorted({*self.aux, *(name for name in needed if needed[name])}))

    def prologue(
        self, logits: jax.ShapeDtypeStruct, bias: jax.Array | None = None
    ) -> tuple[callbacks.Program | None, list[jax.Array]]:
        """Bias, cap and temperature."""
        if bias is None and self.soft_cap is None and self.temperature is None:
            return None, []

        def transform(x: jax.Array, ix: Any, *bias: jax.Array) -> jax.Array:
            x = x + bias[0].astype(x.dtype) if bias else x
            if self.soft_cap is not None:
                x = self.soft_cap * jnp.tanh(x * (1 / self.soft_cap))
            # A class hidden by -inf must not make its gradient NaN.
            if isinstance(self.temperature, jax.Array):
                return jnp.where(
                    x == -jnp.inf, x, jnp.where(x == -jnp.inf, 0, x) * (1 / self.temperature)
                )
            return x if self.temperature is None else x * (1 / self.temperature)

        axes, arrays = range(logits.ndim), [] if bias is None else [bias]
        return callbacks.split(
            transform, [logits.dtype], logits.shape, arrays=arrays, sides=(axes[:-1], axes[-1:])
        )

    def finish(self, results: Sequence[jax.Array], targets: Targets) -> Any:
        found = {name: x[..., 0] for name, x in zip(self.quantities, results, strict=True)}
        if targets.where is not None:
            found = {name: jnp.where(targets.where, x, 0) for name, x in found.items()}
        loss = found["nll"]
        if _on(self.label_smoothing):
            share, uniform = self.label_smoothing, found["uniform"]
            loss = (1 - share) * loss + share * jnp.where(
                (share == 0) & jnp.isinf(uniform), 0, uniform
            )
        if _on(self.z_loss):
            loss += self.z_loss * found["lse"] ** 2
        invalid = (
            targets.labels < 0 if targets.where is None else (targets.labels < 0) & targets.where
        )
        loss = jnp.where(invalid, jnp.nan, loss)
        return (loss, {name: found[name] for name in self.aux}) if self.aux else loss


def _on(weight: Any) -> bool:
    return isinstance(weight, jax.Array) or bool(weight)


def _scalar(value: Any, argument: str, dtype: Any) -> Any:
    if value is None:
        return None
    if np.ndim(value) != 0:
        raise ValueError(f"{argument} must be a scalar, got shape {np.shape(value)}")
    if isinstance(value, jax.core.Tracer):
        return jnp.asarray(value).astype(dtype)
    expected, allowed = _RANGES[argument]
    if isinstance(value, str | complex) or not allowed(float(value)):
        raise ValueError(f"{argument} must be {expected}, got {value!r}")
    return float(value)

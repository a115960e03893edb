"""IEEE's rounding modes, which NumPy lacks."""

import ctypes
import ctypes.util

import numpy as np

_fma = ctypes.CFUNCTYPE(*[ctypes.c_double] * 4)(("fma", ctypes.CDLL(ctypes.util.find_library("m"))))


def rounded(x: np.ndarray, dtype: np.dtype, mode: str | None) -> np.ndarray:
    """From float64. The mode is "rn", "rz", "rm" or "rp", and None is the first."""
    near = x.astype(dtype)
    if mode in (None, "rn") and dtype.itemsize >= 4:
        return near
    # For bfloat16, `near` was rounded twice. It is still one of the two neighbours.
    wide, infinity = near.astype(np.float64), np.full(1, np.inf, dtype)
    low = np.where(wide > x, np.nextafter(near, -infinity), near)
    high = np.where(wide < x, np.nextafter(near, infinity), near)
    if mode in ("rz", "rm", "rp"):
        return np.where(x < 0, high, low) if mode == "rz" else low if mode == "rm" else high
    below, above = x - low.astype(np.float64), high.astype(np.float64) - x
    return np.where((below == above) | np.isinf(wide), near, np.where(below < above, low, high))


def fused(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    """`a * b + c`, in float64."""
    return (
        np.fromiter(map(_fma, a, b, c), float) if a.itemsize == 8 else a.astype(np.float64) * b + c
    )


def _sum_and_error(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    total = a + b
    part = total - a
    return total, (a - (total - part)) + (b - part)


def sum_towards_zero(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    total, lost = _sum_and_error(a, b)
    return np.where(np.sign(lost) * np.sign(total) < 0, np.nextafter(total, 0), total)


def sticky_sum(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """In float64, with an odd last bit if inexact, so that two roundings give what one would."""
    total, lost = _sum_and_error(a, b)
    moves = (abs(lost) > 0) & (total.view(np.uint64) & 1 == 0)
    return np.where(moves, np.nextafter(total, np.copysign(np.inf, lost)), total)


def flushed(x: np.ndarray) -> np.ndarray:
    """`.ftz`, with float32's limit for narrower types too."""
    return np.where(abs(x) < np.finfo(f"f{max(x.itemsize, 4)}").tiny, x * 0, x)


def saturated(x: np.ndarray) -> np.ndarray:
    """`.sat`: to between 0 and 1, with 0 for NaN."""
    return np.fmin(np.fmax(x, 0), 1).astype(x.dtype)

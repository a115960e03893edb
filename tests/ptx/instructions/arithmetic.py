"""Moves, and arithmetic on each thread's own registers.

The approximate instructions are exact here.
"""

import functools
import operator
from collections.abc import Callable

import numpy as np

from tests.ptx.instructions.decoding import FLOAT, INTEGER, Step, formula, meaning
from tests.ptx.instructions.rounding import (
    flushed,
    fused,
    rounded,
    saturated,
    sticky_sum,
    sum_towards_zero,
)
from tests.ptx.registers import TYPES, Product, is_constant, reader, writer
from tests.ptx.state import Warpgroup
from tests.ptx.text import Instruction, require

type Function = Callable[..., np.ndarray]


def _of_one_type(instruction: Instruction, function: Function, kind: str) -> Step:
    return formula(instruction, function, [kind] * (len(instruction.operands) - 1), kind)


@meaning(rf"mov\.(pred|{INTEGER}|{FLOAT})")
def _move(instruction: Instruction, kind: str) -> Step:
    target, source = instruction.operands
    dtype = TYPES[kind]
    if isinstance(source, list):
        readers, write = (
            [reader(x, f"b{8 * dtype.itemsize // len(source)}") for x in source],
            writer(instruction, target),
        )
        return lambda group: write(
            group.registers, np.stack([x(group.registers) for x in readers], 1).view(dtype)[:, 0]
        )
    if isinstance(target, list):
        return _unpack(instruction, kind)
    copy = _of_one_type(instruction, lambda x: x, kind)

    def step(group: Warpgroup) -> None:
        registers = group.registers
        if registers.active is None and source in registers and registers[source].dtype is None:
            registers[target] = registers[source]
        else:
            copy(group)

    return copy if is_constant(source) else step


def _unpack(instruction: Instruction, kind: str) -> Step:
    targets, source = instruction.operands
    read, writers = reader(source, kind), [writer(instruction, x) for x in targets]
    piece = TYPES[f"b{8 * TYPES[kind].itemsize // len(targets)}"]

    def step(group: Warpgroup) -> None:
        for write, values in zip(
            writers, read(group.registers)[:, None].view(piece).T, strict=True
        ):
            write(group.registers, values.copy())

    return step


@meaning(r"cvta(?:\.to)?\.(?:global|param|local|const)\.u64")
def _same_address(instruction: Instruction) -> Step:
    return _of_one_type(instruction, lambda x: x, "u64")


@meaning(rf"selp\.({INTEGER}|f32|f64)")
def _select(instruction: Instruction, kind: str) -> Step:
    return formula(instruction, lambda a, b, c: np.where(c, a, b), [kind, kind, "pred"], kind)


_LOGIC = {"and": operator.and_, "or": operator.or_, "xor": operator.xor, "not": operator.inv}


@meaning(r"(and|or|xor|not)\.(pred|b16|b32|b64)")
def _logic(instruction: Instruction, name: str, kind: str) -> Step:
    return _of_one_type(instruction, _LOGIC[name], kind)


def _comparison(how: str, kind: str) -> Function:
    how = {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}.get(how, how)
    if kind[0] in "us" or how in ("eq", "lt", "le", "gt", "ge"):
        return getattr(operator, how)
    if how in ("nan", "num"):
        return lambda a, b: ((a != a) | (b != b)) == (how == "nan")
    if how == "ne":
        return lambda a, b: (a < b) | (a > b)
    opposite = _comparison(
        {"equ": "ne", "neu": "eq", "ltu": "ge", "leu": "gt", "gtu": "le", "geu": "lt"}[how], kind
    )
    return lambda a, b: ~opposite(a, b)


_COMPARISON = r"((?:eq|ne|lt|le|gt|ge)u?|lo|ls|hi|hs|nan|num)"


@meaning(rf"setp\.{_COMPARISON}(?:\.(and|or|xor))?\.({INTEGER}|{FLOAT})")
def _compare(instruction: Instruction, how: str, join: str | None, kind: str) -> Step:
    compare = _comparison(how, kind)
    if join is None:
        return formula(instruction, compare, [kind, kind], "pred")
    return formula(
        instruction, lambda a, b, c: _LOGIC[join](compare(a, b), c), [kind, kind, "pred"], "pred"
    )


@meaning(rf"setp\.{_COMPARISON}\.(bf16|f16)x2")
def _compare_pairs(instruction: Instruction, how: str, kind: str) -> Step:
    targets, *sources = instruction.operands
    readers, writers = (
        [reader(x, "b32") for x in sources],
        [writer(instruction, x) for x in targets.split("|")],
    )

    def step(group: Warpgroup) -> None:
        results = _comparison(how, kind)(
            *(read(group.registers)[:, None].view(TYPES[kind]) for read in readers)
        )
        for write, values in zip(writers, results.T, strict=True):
            write(group.registers, values.copy())

    return step


@meaning(r"testp\.(finite|infinite|notanumber)\.(f32|f64)")
def _test(instruction: Instruction, what: str, kind: str) -> Step:
    return formula(
        instruction,
        {"finite": np.isfinite, "infinite": np.isinf}.get(what, np.isnan),
        [kind],
        "pred",
    )


def _wide(x: np.ndarray) -> np.ndarray:
    return x.astype(f"{x.dtype.kind}{2 * x.itemsize}" if x.itemsize < 8 else object)


def _upper_half(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return (_wide(a) * _wide(b) >> 8 * a.itemsize).astype(a.dtype)


_INTEGER = {
    **{
        "add": np.add,
        "sub": np.subtract,
        "neg": np.negative,
        "abs": np.abs,
        "min": np.minimum,
        "max": np.maximum,
    },
    **{"mul.lo": np.multiply, "mad.lo": lambda a, b, c: a * b + c},
    **{"mul.hi": _upper_half, "mad.hi": lambda a, b, c: _upper_half(a, b) + c},
    **{"div": lambda a, b: (a - np.fmod(a, b)) // b, "rem": np.fmod},
}


@meaning(rf"({'|'.join(_INTEGER)})\.([us](?:16|32|64))")
def _integer(instruction: Instruction, name: str, kind: str) -> Step:
    return _of_one_type(instruction, _INTEGER[name], kind)


@meaning(r"(add|sub|mad)(c?)(\.lo|\.hi|)(\.cc)?\.u32")
def _with_carry(
    instruction: Instruction, name: str, takes: str, half: str, gives: str | None
) -> Step:
    target, *sources = instruction.operands
    readers, write = [reader(x, "u32") for x in sources], writer(instruction, target)

    def step(group: Warpgroup) -> None:
        registers = group.registers
        a, b, *rest = (read(registers).astype(np.uint64) for read in readers)
        if name == "mad":
            a, b = a * b >> 32 * (half == ".hi") & 0xFFFFFFFF, rest[0]
        b = b + (registers["carry"] if takes else 0)
        total = a - b if name == "sub" else a + b
        if gives:
            registers["carry"] = np.where(
                True if registers.active is None else registers.active,
                total >> 32 & 1,
                registers["carry"],
            )
        write(registers, total.astype(np.uint32))

    return step


@meaning(r"(mul|mad)\.wide\.([us])(16|32)")
def _widening_product(instruction: Instruction, name: str, sign: str, bits: str) -> Step:
    double = f"{sign}{2 * int(bits)}"
    kinds = [sign + bits] * 2 + [double] * (name == "mad")
    return formula(instruction, lambda a, b, c=0: _wide(a) * _wide(b) + c, kinds, double)


def _shifted(shift: np.ufunc, x: np.ndarray, count: np.ndarray) -> np.ndarray:
    """NumPy, like PTX, shifts every bit out for a count that is too large."""
    return shift(x, np.minimum(count, 64).astype(x.dtype))


@meaning(r"sh([lr])\.([bus](?:16|32|64))")
def _shift(instruction: Instruction, direction: str, kind: str) -> Step:
    shift = np.left_shift if direction == "l" else np.right_shift
    return formula(instruction, functools.partial(_shifted, shift), [kind, "u32"], kind)


@meaning(r"shf\.([lr])\.(wrap|clamp)\.b32")
def _funnel_shift(instruction: Instruction, direction: str, mode: str) -> Step:
    def shift(low: np.ndarray, high: np.ndarray, count: np.ndarray) -> np.ndarray:
        count = count & 31 if mode == "wrap" else np.minimum(count, 32)
        return (_wide(high) << 32 | low) >> (32 - count if direction == "l" else count)

    return _of_one_type(instruction, shift, "b32")


@meaning(r"bfe\.([us](?:32|64))")
def _bit_field(instruction: Instruction, kind: str) -> Step:
    def extract(x: np.ndarray, start: np.ndarray, length: np.ndarray) -> np.ndarray:
        spare = 8 * x.itemsize - np.minimum(length & 255, 8 * x.itemsize)
        at_top = _shifted(np.left_shift, _shifted(np.right_shift, x, start & 255), spare)
        return _shifted(np.right_shift, at_top, spare)

    return formula(instruction, extract, [kind, "u32", "u32"], kind)


@meaning(r"(popc|clz)\.(b32|b64)")
def _count_bits(instruction: Instruction, name: str, kind: str) -> Step:
    def leading_zeros(x: np.ndarray) -> np.ndarray:
        return np.array([8 * x.itemsize - each.bit_length() for each in x.tolist()])

    return formula(
        instruction, np.bitwise_count if name == "popc" else leading_zeros, [kind], "u32"
    )


@meaning(r"prmt\.b32")
def _permute_bytes(instruction: Instruction) -> Step:
    def permute(a: np.ndarray, b: np.ndarray, selector: np.ndarray) -> np.ndarray:
        picks = selector[:, None] >> np.arange(0, 16, 4, dtype=np.uint32)
        picked = np.take_along_axis(np.stack([a, b], 1).view(np.uint8), picks & 7, 1)
        return np.where(picks & 8, (picked >> 7) * 255, picked).view(np.uint32)[:, 0]

    return _of_one_type(instruction, permute, "b32")


@meaning(r"lop3\.b32")
def _truth_table(instruction: Instruction) -> Step:
    def look_up(a: np.ndarray, b: np.ndarray, c: np.ndarray, table: np.ndarray) -> np.ndarray:
        rows = (i for i in range(8) if table[0] >> i & 1)
        return sum(
            ((a if i & 4 else ~a) & (b if i & 2 else ~b) & (c if i & 1 else ~c) for i in rows),
            0 * a,
        )

    return _of_one_type(instruction, look_up, "b32")


# With no rounding modifier, ptxas may fuse a product into the sums that use it. Fusing does so
# wherever it is allowed.


@meaning(r"(mul|div)(?:\.full)?\.f32", when_fusing=True)
def _fusable_product(instruction: Instruction, name: str) -> Step:
    """An approximate quotient is a product with the reciprocal."""
    target, *sources = instruction.operands
    function = _ROUNDED[name]
    multiply, (a, b) = (
        _of_one_type(instruction, function, "f32"),
        (reader(x, "f32") for x in sources),
    )

    def step(group: Warpgroup) -> None:
        registers = group.registers
        exact = function(a(registers).astype(np.float64), b(registers))
        multiply(group)
        if registers.active is not None:
            exact = np.where(registers.active, exact, registers[target])
        registers[target] = Product(registers[target], exact)

    return step


@meaning(r"(add|sub)\.f32", when_fusing=True)
def _fusing_sum(instruction: Instruction, name: str) -> Step:
    target, left, right = instruction.operands
    function, write = _INTEGER[name], writer(instruction, target)
    read_left, read_right = reader(left, "f32"), reader(right, "f32")

    def step(group: Warpgroup) -> None:
        registers = group.registers
        a, b = registers.get(left), registers.get(right)
        a = a.exact if type(a) is Product else read_left(registers)
        b = b.exact if type(b) is Product and a.itemsize == 4 else read_right(registers)
        write(registers, function(a, b).astype(np.float32, copy=False))

    return step


_EXACT = {"neg": np.negative, "abs": np.abs, "copysign": lambda sign, x: np.copysign(x, sign)}
_EXACT |= {"max": np.fmax, "min": np.fmin, "max.NaN": np.maximum, "min.NaN": np.minimum}
_ROUNDED = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "sqrt": np.sqrt,
}
_ROUNDED |= {"rcp": np.reciprocal, "fma": fused}
_APPROXIMATE = {"ex2": np.exp2, "lg2": np.log2, "tanh": np.tanh, "sin": np.sin, "cos": np.cos}
_APPROXIMATE |= {"rsqrt": lambda x: 1 / np.sqrt(x.astype(np.float64))} | {
    x: _ROUNDED[x] for x in ("div", "sqrt", "rcp")
}
_STICKY = {
    "add": sticky_sum,
    "sub": lambda a, b: sticky_sum(a, -b),
    "fma": lambda a, b, c: sticky_sum(a * b, c),
}


def _on_floats(
    instruction: Instruction, function: Function, flushes: str | None, kind: str, pairs: str | None
) -> Step:
    dtype = TYPES[kind]
    require(not flushes or kind != "f16", "unknown flushing of float16")

    def flushing(*xs: np.ndarray) -> np.ndarray:
        return flushed(function(*map(flushed, xs)).astype(dtype, copy=False))

    each = flushing if flushes else function
    if not pairs:
        return _of_one_type(instruction, each, kind)
    word = f"b{16 * dtype.itemsize}"
    return _of_one_type(
        instruction,
        lambda *xs: each(*(x.view(dtype) for x in xs)).astype(dtype).view(TYPES[word]),
        word,
    )


@meaning(rf"(neg|abs|copysign|max|min)(\.ftz)?(\.NaN)?\.({FLOAT})(x2)?")
def _exact(
    instruction: Instruction, name: str, flushes: str | None, nan: str | None, *types: str
) -> Step:
    function = _EXACT[name + (nan or "")]
    of_three = len(instruction.operands) == 4
    return _on_floats(
        instruction,
        (lambda a, b, c: function(function(a, b), c)) if of_three else function,
        flushes,
        *types,
    )


@meaning(rf"({'|'.join(_APPROXIMATE)})\.(?:approx|full)(\.ftz)?\.(bf16|f16|f32)(x2)?")
def _approximate(instruction: Instruction, name: str, *rest: str) -> Step:
    return _on_floats(instruction, _APPROXIMATE[name], *rest)


@meaning(r"(rcp|rsqrt)\.approx(\.ftz)?\.f64")
def _approximate_double(instruction: Instruction, name: str, is_coarse: str | None) -> Step:
    """The flushing forms read and write the upper word alone."""

    def upper(x: np.ndarray) -> np.ndarray:
        return (flushed(x).view(np.uint64) >> 32 << 32).view(np.float64) if is_coarse else x

    return _of_one_type(instruction, lambda x: upper(_APPROXIMATE[name](upper(x))), "f64")


@meaning(r"add\.rz\.f64")
def _truncated_sum(instruction: Instruction) -> Step:
    return _of_one_type(instruction, sum_towards_zero, "f64")


@meaning(rf"({'|'.join(_ROUNDED)})(?:\.(r[nzmp]))?(\.ftz)?(\.sat)?\.({FLOAT})(x2)?")
def _rounding(
    instruction: Instruction,
    name: str,
    mode: str | None,
    flushes: str | None,
    saturates: str | None,
    *types: str,
) -> Step:
    dtype = TYPES[types[0]]
    if mode in (None, "rn") and dtype.itemsize >= 4 and not saturates:
        return _on_floats(instruction, _ROUNDED[name], flushes, *types)
    require(dtype.itemsize < 8, "unknown rounding of float64")

    def function(*xs: np.ndarray) -> np.ndarray:
        result = rounded(
            _STICKY.get(name, _ROUNDED[name])(*(x.astype(np.float64) for x in xs)), dtype, mode
        )
        return saturated(result) if saturates else result

    return _on_floats(instruction, function, flushes, *types)


@meaning(r"(add|sub|fma)(?:\.rn)?\.f32\.(bf16|f16)")
def _mixed(instruction: Instruction, name: str, kind: str) -> Step:
    """Blackwell's. All but the last operand have 16 bits."""
    kinds = [kind] * (len(instruction.operands) - 2) + ["f32"]
    return formula(instruction, lambda *xs: _ROUNDED[name](*map(np.float32, xs)), kinds, "f32")


@meaning(r"(min|max)\.relu\.s32")
def _at_least_zero(instruction: Instruction, name: str) -> Step:
    return _of_one_type(instruction, lambda a, b: np.maximum(_INTEGER[name](a, b), 0), "s32")

"""Executes a kernel's launch code, straight-line LLVM, for its grid, parameters and descriptors."""

import dataclasses
import re
from collections.abc import Sequence

import ml_dtypes
import numpy as np

from tests.ptx.text import KernelFault, require

# Mosaic's numbers for the element types of a descriptor.
_TYPES = {
    1: "u1",
    2: "u2",
    3: "u4",
    4: "u8",
    5: "f2",
    6: "f4",
    7: ml_dtypes.bfloat16,
    9: "i4",
    10: "i8",
}
# A struct's fields need only be apart.
_WIDTHS = {"aggregate": 8, "ptr": 8, "i64": 8, "i32": 4, "i16": 2, "i8": 1}
_FUNCTION = re.compile(r"^define \w+ @\w+\((.*?)\) \{\n(.*?)^\}", re.DOTALL | re.MULTILINE)
_STATEMENT = re.compile(r"\s*(?:(%\d+) = )?(\w+) (.*?)(?:, align \d+)?")
_VALUE = re.compile(r"(?<![\w@])(%\d+|-?\d+|undef|poison|null)")
DESCRIPTOR_BYTES = 128


@dataclasses.dataclass(frozen=True)
class TensorMap:
    base: int
    dtype: np.dtype
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    swizzle: int
    box: tuple[int, ...]

    def __post_init__(self) -> None:
        """What `cuTensorMapEncodeTiled` demands.

        It does not tie the box to the sizes. A refusal aborts the process.
        """
        size = self.dtype.itemsize
        rules = (
            self.base % 16 == 0 and 1 <= len(self.sizes) <= 5 and self.strides[-1] == 1,
            all(0 < n <= 2**32 for n in self.sizes) and all(0 < n <= 256 for n in self.box),
            all(
                n * size % 16 == 0 and n * size < 2**40 for n in (*self.strides[:-1], self.box[-1])
            ),
            self.swizzle == 16 or self.box[-1] * size <= self.swizzle,
        )
        require(all(rules), f"the driver would refuse {self}")


@dataclasses.dataclass(frozen=True)
class Launch:
    grid: tuple[int, ...]
    cluster: int
    threads: int
    shared_bytes: int
    parameters: dict[str, int | list[TensorMap]]


def launch(llvm: str, pointers: Sequence[int], parameters: dict[str, int]) -> Launch:
    """For buffers at these addresses, and a kernel whose parameters have these names and sizes."""
    arguments, body = _FUNCTION.search(llvm).groups()
    values = dict.fromkeys(re.findall(r"%\d+", arguments), 0)
    cells = {8 * i: pointer for i, pointer in enumerate(pointers)}

    def value(token):
        return values[token] if token[0] == "%" else {} if token.isalpha() else int(token)

    def read(at, count):
        return tuple(cells[at + 8 * i] for i in range(count))

    def load(at, size):
        """An array is one of descriptors. JAX 0.11 copies it whole, and so into one cell."""
        if not size or isinstance(cells[at], list):
            return cells[at]
        return [cells[at + i] for i in range(0, size, DESCRIPTOR_BYTES)]

    for number, line in enumerate(body.splitlines(), 1):
        name, op, rest = _STATEMENT.fullmatch(line).groups()
        array = re.match(r"\[(\d+) x i8\]", rest)
        rest = re.sub(r"\{.*?\}|\[\d+ x \w+\]", "aggregate", rest)
        xs = [*map(value, _VALUE.findall(rest))]
        match op:
            case "alloca":
                values[name] = number << 24
            case "load":
                values[name] = load(xs[0], array and int(array[1]))
            case "store":
                cells[xs[1]] = xs[0]
            case "getelementptr":
                values[name] = xs[0] + xs[-1] * _WIDTHS[rest.split(",")[0].split()[-1]]
            case "insertvalue":
                values[name] = xs[0] | {tuple(xs[2:]): xs[1]}
            case "extractvalue":
                values[name] = xs[0][tuple(xs[1:])]
            case "ptrtoint" | "inttoptr" | "add":
                values[name] = sum(xs)
            case "mul":
                values[name] = xs[0] * xs[1]
            case "call" if "@mosaic_gpu_init_tma_desc" in rest:
                sizes, strides, box = (read(xs[i], xs[3]) for i in (4, 5, 7))
                cells[xs[0]] = TensorMap(xs[1], np.dtype(_TYPES[xs[2]]), sizes, strides, xs[6], box)
            case "call" if re.search("@mosaic_gpu_(launch_kernel|build_kernel_spec)", rest):
                require(
                    max(xs[5:7] + xs[8:10]) == 1,
                    "unknown launch: clusters and blocks must have one axis",
                )
                places = zip(parameters.items(), read(xs[13], len(parameters)), strict=True)
                given = {name: load(at, size) for (name, size), at in places}
                return Launch(tuple(xs[1:4]), max(xs[4], 1), xs[7], xs[10], given)
            case _:
                raise KernelFault(f"unknown launch code: {line}")
    raise KernelFault("the launch code launches nothing")

"""Reads PTX into a list of instructions."""

import collections
import dataclasses
import re

from tests.ptx import calls

# A name or a number; a list for `{a, b}`; a tuple for `[address]`.
type Operand = str | list[Operand] | tuple[Operand, ...]

_NOISE = re.compile(r"//(?! site: ).*|^\s*\.(?:loc|file)\s.*", re.MULTILINE)
_ENTRY = re.compile(r"\.entry (\w+)\((.*?)\).*?\{", re.DOTALL)
_STATEMENT = re.compile(r"\s*(?:(\{)|(\})|// site: (\S+)|([$\w]+):(?!:)|([^;]+);)")
_INSTRUCTION = re.compile(r"(?:@(\S+)\s+)?([\w.:]+)\s*(.*)", re.DOTALL)
_OPERAND = re.compile(r"[\[\]{}]|[^\s,\[\]{}]+(?:\s*\+\s*[\w-]+)?")
_CONSTANTS = re.compile(r"^\.(?:global|const) .*\.b8 (\w+)\[(\d+)\] = \{(.*?)\};", re.MULTILINE)


class KernelFault(RuntimeError):
    """The kernel would hang, crash or corrupt a GPU, or did what the executor does not know."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise KernelFault(message)


@dataclasses.dataclass(eq=False, slots=True)
class Instruction:
    line: str
    guard: str | None
    opcode: str
    operands: list[Operand]
    # What is in scope: each label's place in the code, and the bytes in each register or family of
    # registers.
    names: collections.ChainMap[str, int]
    site: str | None  # For inline PTX with a `// site:` comment, the source line that emitted it.

    def register_bytes(self, name: str) -> int:
        return self.names.get(name) or self.names[name.rstrip("0123456789") + "<>"]


@dataclasses.dataclass(eq=False)
class Kernel:
    name: str
    parameters: dict[str, int]  # The size of each that is an array, or else 0.
    constants: dict[str, bytes]
    code: list[Instruction] = dataclasses.field(default_factory=list)
    labelled: set[int] = dataclasses.field(default_factory=set)
    branch_tables: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    local_bytes: int = 0


def parse(ptx: str) -> Kernel:
    ptx = calls.inlined(_NOISE.sub("", ptx))
    entry = _ENTRY.search(ptx)
    parameters = {
        name: int(size or 0)
        for name, size in re.findall(r"(\w+_param_\d+)(?:\[(\d+)\])?", entry[2])
    }
    constants = {
        name: bytes(map(int, values.split(","))).ljust(int(size), b"\0")
        for name, size, values in _CONSTANTS.findall(ptx[: entry.start()])
    }
    kernel = Kernel(entry[1], parameters, constants)
    names, at, site = collections.ChainMap[str, int]().new_child(), entry.end(), None
    while len(names.maps) > 1:
        statement = _STATEMENT.match(ptx, at)
        (opens, closes, marker, label, line), at = statement.groups(), statement.end()
        if opens or closes:
            names = names.new_child() if opens else names.parents
        elif marker:
            site = marker
        elif label:
            names[label] = len(kernel.code)
            kernel.labelled.add(len(kernel.code))
        elif line.startswith(".branchtargets"):  # The label before it is its name.
            kernel.branch_tables[[*names.maps[0]][-1]] = line.replace(",", " ").split()[1:]
        elif line.startswith("."):
            _declare(line, kernel, names)
        else:
            guard, opcode, rest = _INSTRUCTION.match(line).groups()
            kernel.code.append(Instruction(line, guard, opcode, _operands(rest), names, site))
            site = None
    return kernel


def _declare(line: str, kernel: Kernel, names: collections.ChainMap[str, int]) -> None:
    if registers := re.fullmatch(r"\.reg\s*\.(?:pred|[a-z]+(\d+)(x2)?)\s+(.*)", line, re.DOTALL):
        size = int(registers[1] or 8) // 8 * (2 if registers[2] else 1)
        names.update(
            {re.sub(r"<\d+>", "<>", name.strip()): size for name in registers[3].split(",")}
        )
    elif depot := re.fullmatch(r"\.local .*__local_depot0\[(\d+)\]", line):
        kernel.local_bytes = int(depot[1])
    else:
        require(
            re.fullmatch(r"\.pragma .*|\.shared .*__dynamic_shmem__0", line),
            f"unknown declaration: {line}",
        )


def _operands(text: str) -> list[Operand]:
    stack: list[list[Operand]] = [[]]
    for token in _OPERAND.findall(text):
        if token in "[{":
            stack.append([])
        elif token in "]}":
            inner = stack.pop()
            stack[-1].append(tuple(inner) if token == "]" else inner)
        else:
            stack[-1].append(token.replace(" ", ""))
    return stack[0]

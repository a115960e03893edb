"""Puts the body of each function where it is called.

The maths library has a few, none recursive.
"""

import itertools
import re

_FUNCTION = re.compile(r"^\.func +\([^)]*\) (\w+)\([^)]*\)\s*\{(.*?)^\}", re.DOTALL | re.MULTILINE)
_CALL = re.compile(r"call\.uni \(retval0\),\s*(\w+),\s*\([^)]*\);")
_DEPOT = re.compile(r"\.local [^;]*__local_depot(\d+)\[(\d+)\];")
_PLACE = r"\[(?:\w+_param_|param|func_|)(\d|retval0)(?:\+(\d+))?\]"


def inlined(ptx: str) -> str:
    functions, numbers = dict(_FUNCTION.findall(ptx)), itertools.count()
    if not functions:
        return ptx

    def body(call: re.Match[str]) -> str:
        numbered = re.sub(r"%SPL?\b", r"\g<0>0", functions[call[1]])
        renamed = re.sub(r"%(?=(?:r|rd|rs|p|f|fd|SPL?)[\d<])", f"%call{next(numbers)}_", numbered)
        return "{" + re.sub(r"\bret;", "bra RETURN;", renamed) + "RETURN: }"

    return _with_one_depot(_with_parameters_in_registers(_CALL.sub(body, _FUNCTION.sub("", ptx))))


def _with_parameters_in_registers(ptx: str) -> str:
    def register(name: str, offset: str | None) -> str:
        return f"%passed_{name}_{offset or 0}"

    ptx = re.sub(
        r"\.param [^;,()]*\b(?:param|retval0)(\d?)(?:\[\d+\])?;",
        lambda x: f".reg .b64 {register(x[1] or 'retval0', '<64>')};",
        ptx,
    )
    ptx = re.sub(
        rf"st\.param(?:::func)?(\.\w+)\s+{_PLACE}",
        lambda x: f"mov{x[1]} {register(x[2], x[3])}",
        ptx,
    )
    load = rf"ld\.param(?:::func)?(\.\w+)\s+(\S+), (?=\[(?:retval0|__internal)){_PLACE}"
    return re.sub(load, lambda x: f"mov{x[1]} {x[2]}, {register(x[3], x[4])}", ptx)


def _with_one_depot(ptx: str) -> str:
    """Each function's local memory follows the last one's."""
    sizes = {number: -(-int(size) // 16) * 16 for number, size in _DEPOT.findall(ptx)}
    starts = dict(zip(sizes, itertools.accumulate(sizes.values(), initial=0), strict=False))
    ptx = re.sub(r"__local_depot(\d+);", lambda x: f"{starts[x[1]]};", ptx)
    return _DEPOT.sub(f".local .b8 __local_depot0[{sum(sizes.values())}];", ptx)

"""Compiles a function for a GPU that need not be here, and reads what came out.

The first architecture compiled for sticks to the process, so use one per process.
"""

import collections
import dataclasses
import importlib.util
import os
import pathlib
import re
import tempfile
from collections.abc import Callable
from typing import Any
from unittest import mock

import jax
from jax.experimental import topologies

from tilemax.kernels.runtime import backends, gpus

_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\w+\s+)?([A-Z][\w.]*)(.*)")
_LABEL = re.compile(r"^(\.L_\w+):")


@dataclasses.dataclass(frozen=True)
class Kernel:
    name: str
    registers: int
    spill_bytes: int
    serialized_wgmma: bool
    threads: int
    shared_bytes: int
    ptx: str = dataclasses.field(repr=False)
    sass: str = dataclasses.field(repr=False)

    @property
    def opcodes(self) -> collections.Counter[str]:
        return collections.Counter(opcode for _, opcode, _ in _INSTRUCTION.findall(self.sass))

    def loops(self) -> list[collections.Counter[str]]:
        """The opcodes between each backward branch and its target, shortest first."""
        opcodes: list[str] = []
        labels, spans, last_exit = {}, {}, -1
        for line in self.sass.splitlines():
            if label := _LABEL.match(line):
                labels[label[1]] = len(opcodes)
            elif instruction := _INSTRUCTION.search(line):
                opcodes.append(instruction[2])
                target = re.search(r"\.L_\w+", instruction[3])
                if instruction[2] == "EXIT" and "@" not in line:
                    last_exit = len(opcodes) - 1
                # ptxas moves rare paths, such as retries, behind the exit. They jump back with no condition.
                elif instruction[2].startswith("BRA") and target and target[0] in labels:
                    start = labels[target[0]]
                    if "@" in line or last_exit < start < len(opcodes) - 1:
                        spans[target[0]] = opcodes[start:]
        return sorted(map(collections.Counter, spans.values()), key=lambda loop: loop.total())

    def blocks_per_multiprocessor(self, gpu: gpus.Gpu) -> int:
        by_registers = 65536 // (-(-self.registers // 8) * 8 * self.threads)
        by_memory = (gpu.shared_bytes + 1024) // (self.shared_bytes + 1024)
        return min(by_registers, by_memory, 2048 // self.threads, 32)


def count(opcodes: collections.Counter[str], prefix: str) -> int:
    return sum(n for opcode, n in opcodes.items() if opcode.startswith(prefix))


def missing_compiler() -> str | None:
    """Why this machine cannot compile, if it cannot."""
    if importlib.util.find_spec("jax_cuda13_plugin") is None or _compiler_directory() is None:
        return "NVIDIA's compiler wheels (the `compiler` extra, for Linux only) are not installed"
    return None


def compile_for(gpu: str, fn: Callable[..., Any], *args: Any) -> tuple[Any, list[Kernel]]:
    """XLA's compiled program, and each Mosaic kernel in it that this process has not compiled before."""
    (device,) = absent_devices(gpus.named(gpu))
    sharding = jax.sharding.make_single_device_sharding(device)
    placed = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), args)
    with tempfile.TemporaryDirectory() as dump, jax.default_device(device), backends.assumed_gpu(gpus.named(gpu)):
        # The first ptxas on the path wins, and figures should not depend on the machine's own.
        path = f"{_compiler_directory()}{os.pathsep}{os.environ['PATH']}"
        dumps = {f"MOSAIC_GPU_DUMP_{kind}": "1" for kind in ("PTX", "PTXAS", "SASS_CTRL")}
        with mock.patch.dict(os.environ, dumps, MOSAIC_GPU_DUMP_TO=dump, PATH=path):
            program = jax.jit(fn).lower(*placed).compile()
        return program, [_read_kernel(log) for log in sorted(pathlib.Path(dump).glob("*.ptxas"))]


def _compiler_directory() -> pathlib.Path | None:
    nvidia = importlib.util.find_spec("nvidia")
    roots = (nvidia.submodule_search_locations or []) if nvidia else []
    return next((tool.parent for root in roots for tool in pathlib.Path(root).glob("*/bin/nvdisasm")), None)


def absent_devices(gpu: gpus.Gpu, count: int = 1) -> list[Any]:
    major, minor = divmod(gpu.capability, 10)
    features = "feature_extension: ACCELERATED_FEATURES" if major >= 9 else ""
    limits = {
        "core_count": gpu.multiprocessors,
        "shared_memory_per_block": 49152,
        "shared_memory_per_block_optin": gpu.shared_bytes,
        "shared_memory_per_core": gpu.shared_bytes + 1024,
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        "threads_per_core_limit": 2048,
        "registers_per_block_limit": 2**16,
        "registers_per_core_limit": 2**16,
        "block_dim_limit_x": 2**31 - 1,
        "block_dim_limit_y": 2**16 - 1,
        "block_dim_limit_z": 2**16 - 1,
        # An H100's, for XLA's cost model.
        "fpus_per_core": 128,
        "clock_rate_ghz": 1.98,
        "memory_bandwidth": 3352 * 10**9,
        "l2_cache_size": 50 * 2**20,
        "device_memory_size": 80 * 2**30,
    }
    fields = " ".join(f"{name}: {value}" for name, value in limits.items())
    config = (
        f'platform_name: "CUDA" device_description_str: "{gpu.name}" '
        f"gpu_device_info {{ cuda_compute_capability {{ major: {major} minor: {minor} {features} }} {fields} }}"
    )
    return topologies.get_topology_desc(platform="cuda", target_config=config, topology=f"1x1x{count}").devices


def _read_kernel(path: pathlib.Path) -> Kernel:
    log, ptx = path.read_text(), path.with_suffix(".ptx").read_text()
    # Pallas's own dump of resources is numbered apart from these files, once any kernel was lowered and not compiled.
    passes = path.with_suffix(".mlir-passes.log").read_text()
    shared_size = re.findall(r"dynamic_shared_memory_size (%\w+)", passes)[0]
    return Kernel(
        name=re.findall(r"entry function '(\w+)'", log)[0],
        registers=max(map(int, re.findall(r"Used (\d+) registers", log))),
        spill_bytes=sum(map(int, re.findall(r"(\d+) bytes spill", log))),
        serialized_wgmma="serialized" in log,
        threads=int(re.findall(r"\.(?:max|req)ntid (\d+)", ptx)[0]),
        shared_bytes=int(re.findall(rf"{shared_size} = arith.constant (\d+)", passes)[0]),
        ptx=ptx,
        sass=path.with_suffix(".sass_ctrl").read_text(),
    )

"""Runs NVIDIA's compiler for GPUs that this machine need not have.

Each architecture gets a child process, for three reasons. A process keeps to the first architecture
that it compiles for, a failure may abort it, and a kernel compiled for an absent GPU must not reach
a real one.
"""

import atexit
import dataclasses
import functools
import importlib.util
import os
import pathlib
import pickle
import subprocess
import sys
import tempfile
from typing import Any

import jax
from jax._src import compiler
from jax._src.interpreters import mlir
from jax._src.lib import xla_client
from jax._src.lib.mlir import ir
from jax.experimental import topologies

from tilemax.kernels.dispatch import gpus

_children: dict[tuple[gpus.Gpu, bool], subprocess.Popen[bytes]] = {}


@dataclasses.dataclass(frozen=True)
class Output:
    hlo: str
    temporary_bytes: int
    # This has the PTX, ptxas log, any SASS and launch code of each kernel that was new to the
    # child.
    dumps: str


def missing() -> str | None:
    """Returns the reason why this machine cannot compile, or None if it can."""
    if importlib.util.find_spec("jax_cuda13_plugin") is None or tools() is None:
        return "NVIDIA's compiler wheels (the `compiler` extra, for Linux only) are not installed"
    return None


def tools() -> pathlib.Path | None:
    nvidia = importlib.util.find_spec("nvidia")
    roots = (nvidia.submodule_search_locations or []) if nvidia else []
    return next(
        (tool.parent for root in roots for tool in pathlib.Path(root).glob("*/bin/nvdisasm")), None
    )


def run(gpu: gpus.Gpu, module: bytes, *, disassemble: bool = False) -> Output:
    """Compiles a module of StableHLO.

    Disassembly is optional, as it takes half a second for each kernel, which is most of a small
    kernel's time.
    """
    child = _children.pop((gpu, disassemble), None) or _start(gpu, disassemble)
    try:
        pickle.dump(module, child.stdin)
        child.stdin.flush()
        answer = pickle.load(child.stdout)
    except (EOFError, BrokenPipeError):
        raise RuntimeError(
            f"the compiler for {gpu.name} crashed with exit code {child.wait()}"
        ) from None
    _children[gpu, disassemble] = child
    if isinstance(answer, str):
        raise RuntimeError(f"the compiler for {gpu.name} failed: {answer}")
    return Output(*answer)


def _start(gpu: gpus.Gpu, disassemble: bool) -> subprocess.Popen[bytes]:
    # Dumps are read from standard output: MOSAIC_GPU_DUMP_TO would add a log of every pass, and
    # double the time.
    environment = {
        name: x for name, x in os.environ.items() if not name.startswith("MOSAIC_GPU_DUMP")
    }
    kinds = ["PTX", "PTXAS", "HOST_LLVM"] + ["SASS_CTRL"] * disassemble
    environment |= {f"MOSAIC_GPU_DUMP_{kind}": "1" for kind in kinds}
    # The first ptxas on the path wins, and figures should not depend on the machine's own.
    environment |= {"PATH": f"{tools()}{os.pathsep}{os.environ['PATH']}", "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-m", __name__]
    root = pathlib.Path(__file__).parents[1]
    child = subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment, cwd=root
    )
    atexit.register(child.communicate)
    atexit.register(child.kill)  # Exit handlers run in reverse order.
    pickle.dump(gpu, child.stdin)
    return child


def _serve() -> None:
    # This loads the runtime that kernels link to. It has no effect once XLA has compiled something.
    importlib.import_module("jax.experimental.mosaic.gpu")
    (device,) = absent_devices(pickle.load(sys.stdin.buffer))
    options = compiler.get_compile_options(1, 1, device_assignment=[[device.id]])
    answers = os.fdopen(os.dup(1), "wb")
    while sys.stdin.buffer.peek():
        module = ir.Module.parse(pickle.load(sys.stdin.buffer), mlir.make_ir_context())
        with tempfile.TemporaryFile("w+") as dumps:
            os.dup2(dumps.fileno(), 1)
            try:
                program = device.client.compile(module, xla_client.DeviceList((device,)), options)
                dumps.seek(0)
                (hlo,) = program.hlo_modules()
                memory = program.get_compiled_memory_stats()
                answer = hlo.to_string(), memory.temp_size_in_bytes, dumps.read()
            except jax.errors.JaxRuntimeError as error:
                answer = str(error)
        pickle.dump(answer, answers)
        answers.flush()


@functools.cache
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
        # These are an H100's figures, for XLA's cost model.
        "fpus_per_core": 128,
        "clock_rate_ghz": 1.98,
        "memory_bandwidth": 3352 * 10**9,
        "l2_cache_size": 50 * 2**20,
        "device_memory_size": 80 * 2**30,
    }
    fields = " ".join(f"{name}: {value}" for name, value in limits.items())
    config = (
        f'platform_name: "CUDA" device_description_str: "{gpu.name}" '
        f"gpu_device_info {{ cuda_compute_capability "
        f"{{ major: {major} minor: {minor} {features} }} {fields} }}"
    )
    return topologies.get_topology_desc(
        platform="cuda", target_config=config, topology=f"1x1x{count}"
    ).devices


if __name__ == "__main__":
    _serve()

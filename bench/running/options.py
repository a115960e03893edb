"""The command-line options that the benchmark and the tuning sweep share."""

import argparse
import importlib.metadata
import math
import os
import pathlib
import platform
import re
from collections.abc import Sequence

import jax

from bench.running import processes
from tilemax.kernels.dispatch import gpus, ptxas

RESULTS = pathlib.Path(__file__).parents[1] / "results"


def parser(
    description: str | None, *, seconds: float, has_jobs: bool = True
) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    add = parser.add_argument
    add(
        "--only",
        type=re.compile,
        default="",
        help="run the jobs whose names match this regular expression",
    )
    add(
        "--out",
        type=pathlib.Path,
        default=RESULTS,
        help="where results go (default: bench/results)",
    )
    add("--seconds", type=float, help=f"stop after this long (default on a GPU: {seconds:g})")
    if has_jobs:
        add(
            "--resume",
            action="store_true",
            help="keep the results of the jobs that an earlier run finished",
        )
        add(
            "--at-once",
            type=int,
            help="jobs that compile side by side (default: by cores and memory)",
        )
    add(
        "--rehearse",
        action="store_true",
        help="take the GPU's path on tiny shapes in the interpreter",
    )
    parser.set_defaults(gpu_seconds=seconds)
    return parser


def present_gpu() -> gpus.Gpu | None:
    """Returns this machine's GPU, and turns off JAX's preallocation of its memory.

    Call this before any other use of JAX, or the child processes will have too little memory.
    """
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    return gpus.present()


def run(args: argparse.Namespace, jobs: Sequence[processes.Job], log: processes.Log) -> list[str]:
    """Runs the jobs that were asked for, and names those that there was no time for."""
    chosen = [job for job in jobs if args.only.search(job.name) or args.only.search(job.subject)]
    if not chosen:
        raise SystemExit(
            f"--only {args.only.pattern!r} matches none of:\n" + "\n".join(job.name for job in jobs)
        )
    if present_gpu() is None:
        at_once = 1
        seconds = math.inf
        limits = {"compile_limit": 1800, "run_limit": 600}
    else:
        at_once = _room_for_jobs()
        seconds = args.gpu_seconds
        limits = {"compile_limit": 240, "run_limit": 20}
    left = processes.run(
        chosen, log, at_once=args.at_once or at_once, seconds=args.seconds or seconds, **limits
    )
    return [job.name for job in left]


def _room_for_jobs() -> int:
    """Returns how many jobs may run at once, within the host's and the GPU's memory.

    Two for each core keep the cores busy while the slowest job compiles.
    """
    on_host = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2**32
    on_gpu = jax.local_devices()[0].memory_stats()["bytes_limit"] // 2**31
    return max(1, min(2 * len(os.sched_getaffinity(0)), on_host, on_gpu))


def machine() -> dict[str, str]:
    device = jax.local_devices()[0]
    gpu = gpus.present()
    wanted = re.compile(r"jax|jaxlib|tokamax|nvidia-cudnn.*")
    versions = sorted(
        {
            f"{x.name} {x.version}"
            for x in importlib.metadata.distributions()
            if wanted.fullmatch(x.name)
        }
    )
    return {
        "device": device.device_kind,
        "host": f"{platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}",
        "runtime": " ".join(device.client.platform_version.split()),
        "versions": ", ".join([*versions, f"ptxas {ptxas.in_use(gpu)}"] if gpu else versions),
    }

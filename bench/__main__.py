"""Checks the kernels and times them beside their peers.

Without a GPU, it times the XLA backend beside plain JAX.
"""

import dataclasses
import functools
import importlib.util
import sys
from collections.abc import Sequence

from bench import catalogue, report
from bench.running import jobs, options
from bench.running.processes import Job, Log
from tilemax.kernels.attention.plan import policy
from tilemax.kernels.dispatch import gpus

# An H100 or a B200 also checks these GPUs' policies, which span those of the `mma` engine.
GUESTS = ("sm_80", "sm_120")
# This leaves time to start and to write the report within 10 minutes.
SECONDS = 540


def plan(gpu: gpus.Gpu | None, rehearse: bool) -> list[Job]:
    """Returns the jobs in order: checks of this GPU's kernels, then timings, then the rest."""
    if rehearse:
        backend = "interpret"
        check_scale = "tiny"
        scale = "tiny"
        gpu = gpus.HOPPER
    else:
        backend, check_scale, scale = ("pallas", "check", "gpu") if gpu else ("xla", "", "cpu")
    cases = functools.partial(catalogue.cases, with_attention=has_attention(gpu))

    def checks(title: str, policies: list[gpus.Gpu]) -> list[Job]:
        return [
            Job(f"{title} {x}", functools.partial(jobs.check, check_scale, x, backend, fitting))
            for x, case in (cases(check_scale) if policies else {}).items()
            if case.call and (fitting := list(filter(case.fits, policies)))
        ]

    timings = [
        Job(f"time {name}", functools.partial(jobs.time_entrant, scale, name, backend, who), who)
        for name, case in cases(scale).items()
        if gpu is None or case.fits(gpu)
        for who in jobs.entrants_of(case, backend)
    ]
    tracings = [
        Job(
            f"trace {layers} layers for {traced}",
            functools.partial(jobs.time_tracing, layers, traced),
        )
        for traced in ("pallas", "xla")
        for layers in (1, 32)
    ]
    # Grids and clusters must fit the chip that runs them, whichever chip's tiles they have.
    guests = [gpus.named(name) for name in GUESTS if gpu and gpu.products != "mma"]
    guests = [dataclasses.replace(guest, multiprocessors=gpu.multiprocessors) for guest in guests]
    return (
        checks("check", [gpu] if gpu else [])
        + timings
        + checks("check other GPUs'", guests)
        + tracings
    )


def has_attention(gpu: gpus.Gpu | None) -> bool:
    return gpu is None or bool(policy.entries(gpu))


def main(argv: Sequence[str] | None = None) -> int:
    args = options.parser(__doc__, seconds=SECONDS).parse_args(argv)
    gpu = options.present_gpu()
    if not has_attention(gpu):
        print(f"There are no attention kernels for {gpu.name}, so only the row kernels are run.")
    planned = plan(gpu, args.rehearse)
    log = Log(args.out / "benchmark.jsonl", resume=args.resume)
    left = options.run(args, planned, log)
    machine = options.machine()
    if args.rehearse:
        machine["device"] = "the interpreter (a rehearsal: the times mean nothing)"
    text = report.markdown(machine, log.rows, left)
    (args.out / "benchmark.md").write_text(text)
    print(text)
    if importlib.util.find_spec("matplotlib"):
        report.plot(machine["device"], log.rows, args.out)
    else:
        print("For plots, install matplotlib and run again with --resume.")
    problems = report.problems(log.rows)
    print(
        *problems,
        f"{len(problems)} failures, {len(left)} jobs not reached. Results are in {args.out}",
        sep="\n",
    )
    return int(bool(problems))


if __name__ == "__main__":
    sys.exit(main())

"""Times the valid policies for each entry of the tuning tables, and writes the winners there."""

import contextlib
import dataclasses
import functools
import itertools
import json
import math
import os
import pathlib
import shutil
import sys
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import jax

import tilemax
from bench import attention_cases, catalogue, compiler, programs, report, row_cases, sass
from bench.cases import SCALES, Case
from bench.running import jobs, options, processes
from bench.running.processes import Job, Log, Row
from tilemax.kernels.attention.plan import policy as attention_policy
from tilemax.kernels.attention.plan import tuning as attention_tuning
from tilemax.kernels.dispatch import backends, gpus
from tilemax.kernels.rows.plan import policy as row_policy
from tilemax.kernels.rows.plan import tuning as row_tuning

CURRENT = "current"
# Each job times the current policy too, so its ratios compare with those of other jobs, run at
# another time.
CANDIDATES_PER_JOB = 6
LEAST_GAIN = 0.02


@dataclasses.dataclass(frozen=True)
class Entry:
    """One key of a table, and the call that stands for it: a row case, or else attention's own."""

    key: str
    direction: str
    candidates: tuple[Any, ...]
    scale: str
    backend: str
    gpu: gpus.Gpu
    row_case: str | None = None

    @property
    def name(self) -> str:
        return f"{'rows' if self.row_case else 'attention'} {self.key}"

    def case(self) -> Case:
        if self.row_case:
            return catalogue.cases(self.scale)[self.row_case]
        return attention_cases.for_table_entry(SCALES[self.scale], self.key)

    @contextlib.contextmanager
    def under(self, who: str) -> Iterator[None]:
        """Traces with the candidate whose `repr` is `who`, or else with the current policy."""
        with (
            tilemax.use_backend(self.backend),
            backends.assumed_gpu(self.gpu),
            contextlib.ExitStack() as stack,
        ):
            if who != CURRENT and self.row_case:
                stack.enter_context(row_policy.force(self.candidate(who), self.key))
            elif who != CURRENT:
                stack.enter_context(
                    attention_policy.force(self.key.split()[0], self.candidate(who))
                )
            yield

    def candidate(self, who: str) -> Any:
        return {repr(candidate): candidate for candidate in self.candidates}[who]

    def jobs(self) -> list[Job]:
        groups = itertools.batched(map(repr, self.candidates), CANDIDATES_PER_JOB)
        return [
            Job(f"{self.name} #{i + 1}", functools.partial(race, self, group))
            for i, group in enumerate(groups)
        ]


def entries(scale: str, backend: str, gpu: gpus.Gpu) -> list[Entry]:
    found: dict[str, Entry] = {}
    for key in attention_policy.entries(gpu):
        which, width, load = key.split()
        candidates = tuple(attention_tuning.candidates(which, int(width), gpu, load))
        found[key] = Entry(
            key, "backward" if which == "backward" else "forward", candidates, scale, backend, gpu
        )
    families = row_cases.softmaxes, row_cases.losses, row_cases.reductions, row_cases.callbacks
    for case in (
        case for family in families for case in family(SCALES[scale]) if not case.autotunes
    ):
        for direction in case.work:
            before, timed = programs.stages(case, programs.ours(case), direction)
            with tilemax.use_backend(backend), backends.assumed_gpu(gpu):
                requests = row_tuning.requests(
                    timed, *jax.eval_shape(before, *case.inputs), gpu=gpu
                )
            for request in requests:
                candidates = tuple(request.candidates())
                found.setdefault(
                    request.key.entry,
                    Entry(request.key.entry, direction, candidates, scale, backend, gpu, case.name),
                )
    return list(found.values())


def race(entry: Entry, candidates: Sequence[str]) -> Iterator[Row]:
    case = entry.case()
    return jobs.race(
        case,
        dict.fromkeys([CURRENT, *candidates], programs.ours(case)),
        [entry.direction],
        entry.under,
    )


def gains(entry: Entry, rows: Sequence[Row]) -> dict[str, float]:
    """The candidates that give the current policy's results, and faster by more than the noise.

    The best is first.
    """
    found = {}
    for job in entry.jobs():
        timed = {row["who"]: row for row in rows if row["job"] == job.name and "seconds" in row}
        if current := timed.pop(CURRENT, None):
            for who, row in timed.items():
                gain = current["seconds"] / row["seconds"] - 1
                if row["difference"] <= jobs.TOLERANCE and gain > max(
                    LEAST_GAIN, row["spread"], current["spread"]
                ):
                    found[who] = gain
    return dict(sorted(found.items(), key=lambda item: -item[1]))


def first_without_spills(entry: Entry, ranking: Sequence[str]) -> Iterator[Row]:
    """A policy that spills here may be far worse on neighbouring calls, so no table holds one."""
    case, entry = entry.case(), dataclasses.replace(entry, backend="pallas")
    for who in ranking:
        before, timed = programs.stages(case, programs.ours(case), entry.direction)
        with entry.under(who):
            kernels = sass.compile_for(
                entry.gpu, timed, *jax.eval_shape(before, *case.inputs)
            ).kernels
        if kernels and not any(kernel.spill_bytes or kernel.serialized_wgmma for kernel in kernels):
            yield {"kind": "winner", "who": who}
            return


def winners(rankings: dict[Entry, dict[str, float]], out: pathlib.Path) -> dict[Entry, str]:
    if reason := compiler.missing():
        print(f"The winners are not checked for spills: {reason}.")
        return {entry: next(iter(ranking)) for entry, ranking in rankings.items()}
    log = Log(out / "tuning-spills.jsonl", resume=False)
    checks = [
        Job(x.name, functools.partial(first_without_spills, x, list(rankings[x]))) for x in rankings
    ]
    with mock.patch.dict(os.environ, JAX_PLATFORMS="cpu"):
        processes.run(
            checks,
            log,
            at_once=os.cpu_count() or 1,
            seconds=math.inf,
            compile_limit=1800,
            run_limit=0,
        )
    chosen = {row["job"]: row["who"] for row in log.rows if row["kind"] == "winner"}
    return {entry: chosen[entry.name] for entry in rankings if entry.name in chosen}


def _as_entry(policy: attention_policy.Policy) -> dict[str, Any]:
    """The fields that `repr` leaves out are set for each call, by the policy's `options`."""
    return {x.name: getattr(policy, x.name) for x in dataclasses.fields(policy) if x.repr}


def save(gpu: gpus.Gpu, chosen: dict[Entry, str]) -> None:
    if of_rows := {
        entry.key: entry.candidate(who) for entry, who in chosen.items() if entry.row_case
    }:
        row_tuning.save(gpu, of_rows)
    if of_attention := {
        entry.key: entry.candidate(who) for entry, who in chosen.items() if not entry.row_case
    }:
        tables = json.loads(attention_policy.TABLE.read_text())
        tables[gpu.name] = attention_policy.entries(gpu) | {
            key: _as_entry(winner) for key, winner in of_attention.items()
        }
        # One entry to a line, so that a diff shows what a run changed.
        lines = {
            name: ",\n".join(f'  "{k}": {json.dumps(v)}' for k, v in table.items())
            for name, table in tables.items()
        }
        attention_policy.TABLE.write_text(
            "{\n" + ",\n".join(f' "{k}": {{\n{v}\n }}' for k, v in lines.items()) + "\n}\n"
        )


@contextlib.contextmanager
def tables_copied_to(directory: pathlib.Path) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for name, module in (("attention", attention_policy), ("rows", row_policy)):
            copy = pathlib.Path(shutil.copy(module.TABLE, directory / f"{name}-policies.json"))
            stack.enter_context(mock.patch.object(module, "TABLE", copy))
        yield


def main(argv: Sequence[str] | None = None) -> int:
    parser = options.parser(__doc__, seconds=math.inf)
    args = parser.parse_args(argv)
    gpu = options.present_gpu()
    if gpu is None and not args.rehearse:
        parser.error(
            "tuning needs an NVIDIA GPU. "
            "--rehearse tries the steps without one, and changes no table"
        )
    every = (
        entries("tiny", "interpret", gpus.HOPPER)
        if args.rehearse
        else entries("gpu", "pallas", gpu)
    )
    log = Log(args.out / "tuning.jsonl", resume=args.resume)
    left = options.run(args, [job for entry in every for job in entry.jobs()], log)
    rankings = {entry: ranking for entry in every if (ranking := gains(entry, log.rows))}
    chosen = winners(rankings, args.out)
    with tables_copied_to(args.out) if args.rehearse else contextlib.nullcontext():
        save(every[0].gpu, chosen)
    lines = ([entry.name, who, f"{rankings[entry][who]:.1%}"] for entry, who in chosen.items())
    print(report.table(["entry", "new policy", "gain"], lines))
    # A candidate that cannot be compiled is merely invalid. One that hangs or gives other results
    # has found a bug.
    faults = [
        f"{row['job']}: {row['failure']}"
        for row in log.rows
        if row["kind"] == "end" and row["failure"]
    ]
    faults += [
        f"{row['job']}: {row['who']} differs"
        for row in log.rows
        if (row.get("difference") or 0) > jobs.TOLERANCE
    ]
    print(*faults, f"{len(faults)} faults, {len(left)} jobs left for --resume", sep="\n")
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main())

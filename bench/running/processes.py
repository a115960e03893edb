"""Runs jobs in child processes, so that a kernel or peer that hangs or crashes costs only its job.

A job is a generator. It compiles, yields `MY_TURN`, then uses the device and yields rows of
results. Several jobs compile at once. When all of them have, they take their turns one by one, so
nothing else runs while one is timed. A job that yields `MY_TURN` again lets the others of its group
have a turn first.
"""

import contextlib
import dataclasses
import itertools
import json
import multiprocessing
import pathlib
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any

Row = dict[str, Any]
MY_TURN: Row = {"kind": "turn"}
# A job that compiles or loads a library during its turn yields these around that, to be given the
# longer limit.
COMPILING: Row = {"kind": "compiling"}
RUNNING: Row = {"kind": "running"}


@dataclasses.dataclass(frozen=True)
class Job:
    subject: str
    steps: Callable[[], Iterator[Row]]  # This is pickled for the child process.
    # This names the job's implementation. Neighbouring jobs with one subject form a group.
    who: str | None = None

    @property
    def name(self) -> str:
        return self.subject if self.who is None else f"{self.subject} [{self.who}]"


class Log:
    """Rows of results, each appended to a file of JSON lines as it comes."""

    def __init__(self, path: pathlib.Path, *, resume: bool) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        # A run that was killed may have left half a line, and half a job.
        lines = path.read_text().split("\n")[:-1] if resume and path.exists() else []
        rows = [json.loads(line) for line in lines]
        self.ended = {row["job"] for row in rows if row["kind"] == "end"}
        self.path, self.rows = path, [row for row in rows if row["job"] in self.ended]
        path.write_text("".join(json.dumps(row) + "\n" for row in self.rows))

    def add(self, job: Job, row: Row) -> None:
        self.rows.append({"job": job.name} | ({"who": job.who} if job.who else {}) | row)
        with self.path.open("a") as file:
            file.write(json.dumps(self.rows[-1]) + "\n")
        if row["kind"] == "end":
            self.ended.add(job.name)
            print(f"{job.name}: {row['failure'] or 'done'}", flush=True)


def run(
    jobs: Sequence[Job],
    log: Log,
    *,
    at_once: int,
    seconds: float,
    compile_limit: float,
    run_limit: float,
) -> list[Job]:
    """Runs the jobs that `log` has not seen end, for at most `seconds`, and returns those left.

    A job fails if it is silent for `compile_limit` seconds while it compiles, or for `run_limit`
    while it runs.
    """
    deadline = time.monotonic() + seconds
    while (
        left := [job for job in jobs if job.name not in log.ended]
    ) and time.monotonic() < deadline:
        subjects = {job.subject for job in left[:at_once]}
        children = [
            _Child(job, log, deadline, compile_limit, run_limit)
            for job in left
            if job.subject in subjects
        ]
        try:
            ready = [child for child in children if child.listen()]
            for _, group in itertools.groupby(ready, lambda child: child.job.subject):
                waiting = list(group)
                while waiting:
                    waiting = [child for child in waiting if child.take_turn()]
        finally:
            for child in children:
                child.stop()
    return left


def describe(error: BaseException) -> str:
    """Prints an error's traceback, and returns a one-line summary for a table."""
    traceback.print_exception(error)
    return " ".join(f"{type(error).__name__}: {error}".split())[:200]


class _Child:
    def __init__(
        self, job: Job, log: Log, deadline: float, compile_limit: float, run_limit: float
    ) -> None:
        self.job = job
        self.log = log
        self.deadline = deadline
        self.limits = {COMPILING["kind"]: compile_limit, RUNNING["kind"]: run_limit}
        self.limit = compile_limit
        self.last_heard = time.monotonic()
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork.
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(job, theirs), daemon=True)
        self.process.start()
        theirs.close()

    def take_turn(self) -> bool:
        """Lets the child use the device, and returns whether it then asks for another turn."""
        with contextlib.suppress(BrokenPipeError):  # `listen` reports a child that has died.
            self.connection.send("go")
        self.limit = self.limits[RUNNING["kind"]]
        self.last_heard = time.monotonic()
        return self.listen()

    def listen(self) -> bool:
        """Logs the child's rows. Returns True when it asks for a turn, and False when it ends."""
        while self.job.name not in self.log.ended and (row := self.next_row()):
            if row == MY_TURN:
                return True
            self.limit = self.limits.get(row["kind"], self.limit)
            self.last_heard = time.monotonic()
            if row["kind"] not in self.limits:
                self.log.add(self.job, row)
        self.stop()  # That frees its device memory, and ends any kernel that is still spinning.
        return False

    def next_row(self) -> Row | None:
        """Waits for the child's next row. Returns None if the whole run's time is up."""
        patience = self.last_heard + self.limit
        if not self.connection.poll(max(0, min(patience, self.deadline) - time.monotonic())):
            hung = {"kind": "end", "failure": f"stopped after {self.limit:g} s without a result"}
            return hung if patience < self.deadline else None
        try:
            return self.connection.recv()
        except (EOFError, ConnectionResetError):
            self.process.join(5)
            return {"kind": "end", "failure": f"crashed with exit code {self.process.exitcode}"}

    def stop(self) -> None:
        self.process.kill()
        self.process.join(10)


def _serve(job: Job, connection: Connection) -> None:
    failure = None
    try:
        for row in job.steps():
            connection.send(row)
            if row == MY_TURN:
                connection.recv()
    except Exception as error:
        failure = describe(error)
    connection.send({"kind": "end", "failure": failure})

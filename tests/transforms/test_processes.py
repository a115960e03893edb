import os
import pathlib
import socket
import subprocess
import sys

import pytest


@pytest.mark.slow
def test_two_processes_agree_with_one_device(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    # The processes must meet directly, on loopback.
    environment = {name: x for name, x in os.environ.items() if not name.lower().endswith("_proxy")}
    logs, processes = [tmp_path / f"{number}.log" for number in range(2)], []
    try:
        for number, log in enumerate(logs):
            with log.open("w") as file:
                command = [sys.executable, "-m", "tests.helpers.process", str(port), str(number)]
                root = pathlib.Path(__file__).parents[2]
                options = dict(cwd=root, env=environment | {"JAX_PLATFORMS": "cpu"})
                processes.append(subprocess.Popen(command, stdout=file, stderr=file, **options))
        for number, (process, log) in enumerate(zip(processes, logs, strict=True)):
            status, output = process.wait(240), log.read_text()
            assert status == 0 and f"process {number} of 2 agrees" in output, output
    finally:
        for process in processes:
            process.kill()
            process.wait()

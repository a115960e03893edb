"""Keeps compiled kernels between tests, workers and runs.

A key holds the hash of all that was compiled.
"""

import gzip
import os
import pathlib


class DumpsOnDisk:
    def __init__(self, directory: pathlib.Path) -> None:
        self.directory = directory

    def __contains__(self, key: str) -> bool:
        return (self.directory / key).exists()

    def __getitem__(self, key: str) -> str:
        return gzip.decompress((self.directory / key).read_bytes()).decode()

    def __setitem__(self, key: str, dump: str) -> None:
        # Another worker must never see half a file.
        partial = self.directory / f"{key}.{os.getpid()}"
        partial.write_bytes(gzip.compress(dump.encode(), compresslevel=1))
        partial.replace(self.directory / key)

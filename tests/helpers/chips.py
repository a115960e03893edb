"""Has a test run the kernels that another GPU would get."""

import dataclasses

import pytest

from tilemax.kernels.dispatch import backends, gpus


def as_on(name, multiprocessors=None):
    """A GPU that is present runs them if it can, with grids and clusters of its own size."""
    gpu, present = gpus.named(name), gpus.present()
    if present and not present.can_run(gpu):
        pytest.skip(f"{present.name} cannot run the kernels of {name}")
    count = multiprocessors or min(gpu.multiprocessors, (present or gpu).multiprocessors)
    return backends.assumed_gpu(dataclasses.replace(gpu, multiprocessors=count))

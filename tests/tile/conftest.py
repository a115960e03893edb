import jax
import pytest

from tests.helpers import places


@pytest.fixture
def place(backend):
    """What a function of tiles is wrapped in.

    A compiled kernel is run under both of Pallas's semantics.
    """
    return {"xla": jax.jit, "interpret": places.interpreted, "pallas": places.compiled}[backend]

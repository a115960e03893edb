"""For a tuning sweep: a function's row kernels, the policies to try, and saving the best.

Time each of a request's `candidates` under `policy.force(candidate, request.key)`.
"""

import dataclasses
import itertools
import json
from collections.abc import Callable

import jax

from tilemax.kernels.dispatch import backends
from tilemax.kernels.dispatch.gpus import Gpu
from tilemax.kernels.rows.plan import policy
from tilemax.kernels.rows.plan.policy import Policy, Request, Tiling


@dataclasses.dataclass(eq=False)
class _Listener:
    heard: dict[str, Request]


# A new value is a new key for jit's caches, so every kernel is traced again.
_listener = jax.make_user_context(None)


def requests(fn: Callable[..., object], *args: object, gpu: Gpu) -> list[Request]:
    """One request for each key among the row kernels that `fn(*args)` traces."""
    listener = _Listener({})
    with _listener(listener), backends.assumed_gpu(gpu):
        jax.jit(fn).trace(*args)
    return list(listener.heard.values())


def announce(request: Request) -> None:
    if _listener.value is not None:
        _listener.value.heard.setdefault(request.key, request)


def candidates(request: Request) -> list[Policy]:
    """The valid policies, no two with the same tiling."""
    warpgroups = [count for count in (1, 2, 4) if count <= request.most_warpgroups]
    cluster = request.largest_cluster if request.kind == "resident" else 1
    distinct: dict[Tiling | None, Policy] = {}
    for values, count in itertools.product((16, 32, 64), warpgroups):
        candidate = Policy(values, count, cluster)
        distinct.setdefault(request.tiling_for(candidate), candidate)
    return [candidate for tiling, candidate in distinct.items() if tiling]


def save(gpu: Gpu, winners: dict[str, Policy]) -> None:
    """Adds policies, by their request's key, to `policy.TABLE`."""
    entries = json.loads(policy.TABLE.read_text())
    entries.setdefault(gpu.name, {}).update(
        {key: dataclasses.asdict(winner) for key, winner in winners.items()}
    )
    policy.TABLE.write_text(json.dumps(entries, indent=1, sort_keys=True) + "\n")
    policy.table.cache_clear()
    jax.clear_caches()

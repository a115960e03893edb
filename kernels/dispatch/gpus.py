"""What the policies need to know about a GPU."""

import dataclasses

import jax


@dataclasses.dataclass(frozen=True)
class Gpu:
    name: str
    multiprocessors: int
    shared_bytes: int  # The most that one block may ask for.

    @property
    def capability(self) -> int:
        return int(self.name.removeprefix("sm_"))


HOPPER = Gpu("sm_90", 132, 232448)
KNOWN = {
    gpu.name: gpu
    for gpu in (
        Gpu("sm_80", 108, 166912),
        Gpu("sm_86", 82, 101376),
        Gpu("sm_89", 128, 101376),
        HOPPER,
        Gpu("sm_100", 148, 232448),
        Gpu("sm_120", 170, 101376),
    )
}


def named(name: str) -> Gpu:
    """The flagship GPU of an architecture, such as "sm_90"."""
    if not isinstance(name, str) or name.removesuffix("a") not in KNOWN:
        raise ValueError(f"gpu must be one of {', '.join(KNOWN)}, got {name!r}")
    return KNOWN[name.removesuffix("a")]


def present() -> Gpu | None:
    """The NVIDIA GPU that JAX computes on by default, if there is one."""
    device = jax.config.jax_default_device  # type: ignore[attr-defined]
    if device is None or isinstance(device, str):
        device = jax.local_devices(backend=device)[0]
    major, dot, minor = str(getattr(device, "compute_capability", "")).partition(".")
    if not dot:  # Other makers' GPUs have a name here, not a version.
        return None
    name = f"sm_{major}{minor.rstrip('af')}"
    # 48 KB is what every CUDA device grants.
    return Gpu(name, int(device.core_count), KNOWN[name].shared_bytes if name in KNOWN else 49152)

"""JAX's private names for having XLA's partitioner call back for the code of one shard."""

from tilemax.kernels.jax_internals import explained

with explained():
    from jax._src.core import extend_axis_env_nd
    from jax._src.custom_partitioning_sharding_rule import sdy_sharding_rule_to_mlir
    from jax._src.interpreters.mlir import build_mlir_module_helper, custom_call
    from jax._src.named_sharding import named_sharding_to_xla_hlo_sharding
    from jax._src.xla_bridge import register_plugin_callbacks
    from jaxlib.xla_client import HloSharding, Shape, register_custom_call_partitioner

__all__ = [
    "HloSharding",
    "Shape",
    "build_mlir_module_helper",
    "custom_call",
    "extend_axis_env_nd",
    "named_sharding_to_xla_hlo_sharding",
    "register_custom_call_partitioner",
    "register_plugin_callbacks",
    "sdy_sharding_rule_to_mlir",
]

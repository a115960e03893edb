"""Makes JAX's debugging flags apply to a function's results, and not to its intermediate steps."""

import functools
from collections.abc import Callable

import jax


def opaque[**Parameters, Results](
    fn: Callable[Parameters, Results],
) -> Callable[Parameters, Results]:
    """Wraps `fn` so that `jax_debug_nans`, `jax_debug_infs` and transfer guards skip its steps.

    Outside `jit` those steps run one by one. They transfer constants, and make NaN or -inf that a
    mask will later hide. The results are still checked.
    """

    @functools.wraps(fn)
    def call(*args: Parameters.args, **keywords: Parameters.kwargs) -> Results:
        with jax.debug_nans(False), jax.debug_infs(False), jax.transfer_guard("allow"):
            results = fn(*args, **keywords)
        if jax.debug_nans.value or jax.debug_infs.value:
            try:
                return jax.tree.map(jax.lax.copy_p.bind, results)
            except FloatingPointError as error:
                message = f"invalid value (nan or inf) in the result of {fn.__name__}"
                raise FloatingPointError(message) from error
        return results

    return call

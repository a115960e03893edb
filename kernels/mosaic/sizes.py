"""The sizes that kernels and their policies are built on."""

WARP, WARPGROUP = 32, 128  # In threads.
# The products take bfloat16 and float16.
ELEMENT_BYTES = 2
# Of a strip of a matrix in shared memory, which is the widest swizzle.
PANEL_BYTES = 128
PANEL_WIDTH = PANEL_BYTES // ELEMENT_BYTES


def cdiv(count: int, divisor: int) -> int:
    return -(-count // divisor)


def padded(count: int, multiple: int = PANEL_WIDTH) -> int:
    return cdiv(count, multiple) * multiple

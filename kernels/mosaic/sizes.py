"""The sizes that kernels and their policies are built on."""

WARP, WARPGROUP = 32, 128  # In threads.
# Of bfloat16 and float16, for which the policies' tables and all engines are made.
ELEMENT_BYTES = 2
# Of a strip of a matrix in shared memory, which is the widest swizzle.
PANEL_BYTES = 128
PANEL_WIDTH = PANEL_BYTES // ELEMENT_BYTES
# A product's depth and width are multiples of this.
PRODUCT_STEP = 16


def cdiv(count: int, divisor: int) -> int:
    return -(-count // divisor)


def padded(count: int, multiple: int = PANEL_WIDTH) -> int:
    return cdiv(count, multiple) * multiple

"""Operations on tiles, which work alike inside a kernel and on ordinary arrays."""

"""Integer arithmetic that stays exact for sizes too large for a float."""


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)

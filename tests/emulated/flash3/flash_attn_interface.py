"""Stands for FlashAttention 3's package, which defines its operators on import."""

import tests.emulated.gpu.flash3  # noqa: F401

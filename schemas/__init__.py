"""Frozen records shared by every layer. Data only: no I/O and no torch."""

"""Applies a plan to a module. Start reading at `apply.py`."""

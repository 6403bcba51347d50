"""Carries out a plan on a module. Start at `apply.py`."""

"""Pure passes from a spec and a model graph to a plan. Start at `compile.py`."""

"""Reads another trainer's recipe as a spec: axolotl's, LLaMA-Factory's or TRL's.

This module only recognises one, so that a spec does not pay for importing the rest.
"""

from collections.abc import Collection


def is_recipe(keys: Collection[object]) -> bool:
    """`keys` are the document's outermost."""
    return ("base_model" in keys or "model_name_or_path" in keys) and not ("model" in keys or "cluster" in keys)

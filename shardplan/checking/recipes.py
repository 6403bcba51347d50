"""Checks another trainer's recipe as far as that goes without the model and the data."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from shardplan.compiler.compile import cluster_errors
from shardplan.files.document import parse_document
from shardplan.files.importers.recipes import is_recipe
from shardplan.files.importers.recipes.document import RecipeDocument, translated
from shardplan.files.specs import parse_spec
from shardplan.files.text import error_in, read_text
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import ShardplanError


def read_recipe(file: Path, overrides: Sequence[str], spec_folder: Path) -> RecipeDocument:
    """Raises unless it gives a valid spec. That spec's paths start at `spec_folder`."""
    written = parse_document(file, read_text(file), may_repeat=is_recipe)
    if not (isinstance(written.content, Mapping) and is_recipe(written.content)):
        message = f"{file} is not a recipe of axolotl, LLaMA-Factory or TRL"
        hint = "a recipe has base_model or model_name_or_path, and has neither model nor cluster"
        raise error_in(file, codes.INVALID_VALUE, message, hint)
    recipe = translated(written, overrides, spec_folder)
    parsed = parse_spec(recipe)
    if errors := parsed.errors or cluster_errors(parsed.spec):
        raise ShardplanError(*map(recipe.locate, errors))
    return recipe

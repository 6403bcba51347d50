"""The JSON files that a recipe names. Their paths start at the working folder, as the peers' do."""

import json
from pathlib import Path

from shardplan.files.importers.recipes.section import RecipeSection
from shardplan.files.paths import under
from shardplan.files.text import read_text
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import ShardplanError


def section_in_file(recipe: RecipeSection, key: str, path: str) -> RecipeSection | None:
    """Its diagnostics point at `key` in the recipe. None if it cannot be read, which is reported."""
    try:
        content = json.loads(read_text(under(Path(), path)))
    except ShardplanError as error:
        hint = f"run this in the folder where {recipe.draft.peer} is run, since the path starts there"
        recipe.report(codes.FILE_UNREADABLE, key, error.diagnostics[0].message, hint)
        return None
    except (ValueError, RecursionError) as error:
        recipe.report(codes.SYNTAX, key, f"{path} is not valid JSON: {error}", "fix that file")
        return None
    if not isinstance(content, dict):
        recipe.report(codes.INVALID_VALUE, key, f"{path} is not a JSON object", "check the path")
        return None
    return recipe.elsewhere(key, content, f"{path}: ")


def section_or_file(recipe: RecipeSection, key: str) -> RecipeSection | None:
    """A section that the recipe holds, or names the file of. None if it is not set."""
    if not recipe.options.get(key):
        recipe.take(key)
        return None
    if isinstance(recipe.options[key], str):
        return section_in_file(recipe, key, recipe.text(key) or "")
    return recipe.section(key)

"""Whatever a known key holds, it is translated, left out with a note, or an error."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardplan import ShardplanError
from shardplan.cli.output import with_devices
from shardplan.files.document import Document, parse_document
from shardplan.files.importers.recipes import trl
from shardplan.files.importers.recipes.axolotl import keys as axolotl_keys
from shardplan.files.importers.recipes.document import translated
from shardplan.files.importers.recipes.llamafactory import keys as llamafactory_keys
from shardplan.files.importers.recipes.trainer_keys import TRAINER_KEYS
from shardplan.files.importers.recipes.writing import spec_text
from shardplan.files.specs import parse_spec
from tests.recipes.samples import AXOLOTL, LLAMAFACTORY, LORA, TRL

DIALECTS = {
    "axolotl": (AXOLOTL | LORA, [axolotl_keys.KEYS]),
    "LLaMA-Factory": (LLAMAFACTORY, [llamafactory_keys.KEYS, TRAINER_KEYS]),
    "TRL": (TRL | {"use_peft": True, "lora_target_modules": ["q_proj"]}, [trl.KEYS, TRAINER_KEYS]),
}
_WORDS = st.sampled_from(["path", "type", "beta", "auto", "dpo", "steps", "lora", "0", "chat_template", "roles"])
_SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | _WORDS | st.text(max_size=8)
VALUES = st.recursive(
    _SCALARS, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(_WORDS, inner, max_size=2), max_leaves=4
)
CLUSTER = with_devices((), 2, "l4")


def imported(recipe):
    return translated(Document(Path("recipe.yaml"), recipe, {}, {}), CLUSTER, Path())


@pytest.mark.parametrize("peer", DIALECTS)
def test_no_key_has_two_fates(peer):
    texts = [
        text
        for table in DIALECTS[peer][1]
        for text in (table.translated, *table.left_out.values(), *table.refused.values(), *table.fixed)
    ]
    keys = " ".join(texts).split()
    assert [key for key in set(keys) if keys.count(key) > 1] == []


@pytest.mark.parametrize("peer", DIALECTS)
def test_no_key_is_dropped_in_silence(peer):
    recipe, tables = DIALECTS[peer]
    plain = imported(recipe)

    def is_silent(key, value):
        try:
            changed = imported(recipe | {key: value})
        except ShardplanError:
            return False
        return changed.content == plain.content and not any(key in each.message for each in changed.remarks)

    keys = {key for table in tables for key in table.keys}
    assert sorted(key for key in keys if all(is_silent(key, value) for value in (True, False, 7, "steps"))) == []


@pytest.mark.parametrize("peer", DIALECTS)
@given(data=st.data())
def test_any_values_give_a_spec_or_errors(peer, data):
    recipe, tables = DIALECTS[peer]
    keys = st.sampled_from([key for table in tables for key in table.translated.split()])
    try:
        document = imported(recipe | data.draw(st.dictionaries(keys, VALUES, max_size=3)))
    except ShardplanError as error:
        assert all(each.severity == "error" and each.file for each in error.diagnostics)
        return
    if errors := parse_spec(document).errors:
        assert all(document.locate(each).file for each in errors)
    else:
        written = parse_document(Path("spec.yaml"), spec_text(document)).content
        assert json.dumps(written, sort_keys=True) == json.dumps(document.content, sort_keys=True)

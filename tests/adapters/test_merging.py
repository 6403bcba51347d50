"""Choosing at export time whether to merge, and the rank that an unmerged export has."""

import re
import typing

import pytest

from shardplan import ShardplanError, compile_spec, verify_plan
from shardplan.checking.merging import with_merge
from shardplan.compiler.adapters.merging import MERGEABLE_SCHEMES
from shardplan.schemas.spec.adapters import Adapter, Mergeable
from tests.adapters.models import HEAD, IA3, NEMO, PTUNING, QLORA, SELECTIVE, bottleneck, label_of, lora, tied
from tests.jobs import plan_for, spec_for, write_config
from tests.token_records import new_tokens, plan_with_record


@pytest.mark.parametrize("adapter", [[lora(), IA3, SELECTIVE], [QLORA], [lora(), HEAD], [tied(None)], []], ids=label_of)
def test_the_plan_is_the_one_that_the_compiler_gives(tmp_path, adapter):
    write_config(tmp_path / "model", "llama")
    plain, merged = (
        plan_with_record(
            tmp_path, adapter=[each | {"merge": merge} for each in adapter] or None, tokenizer=new_tokens(1)
        )
        for merge in (False, True)
    )
    for plan, merge, expected in ((plain, True, merged), (merged, False, plain), (merged, True, merged)):
        changed = with_merge(plan, merge)
        assert (changed.fingerprint, changed.job_id) == (expected.fingerprint, plain.job_id)
        assert not verify_plan(changed)


@pytest.mark.parametrize(
    "adapter",
    [[lora(), PTUNING], [IA3, bottleneck()], [tied("add")], [lora(targets=["q_proj", "lm_head"])]],
    ids=label_of,
)
def test_it_is_refused_where_the_compiler_refuses(tmp_path, adapter):
    write_config(tmp_path / "model", "tied_llama")
    first, *others = adapter
    (expected,) = compile_spec(spec_for(adapter=[first | {"merge": True}, *others]), tmp_path).failure()
    plan = plan_for(tmp_path, adapter=adapter)
    with pytest.raises(ShardplanError, match="without --merge") as raised:
        with_merge(plan, True)
    assert [(each.code, each.message) for each in raised.value.diagnostics] == [(expected.code, expected.message)]
    assert with_merge(plan, False) == plan


def test_the_mergeable_schemes_are_those_with_a_merge_key():
    members = (typing.get_args(member) for member in typing.get_args(typing.get_args(Adapter)[0]))
    tags = {tag.tag for record, tag in members if issubclass(record, Mergeable)}
    assert tags == {f"scheme={scheme}" for scheme in MERGEABLE_SCHEMES}


@pytest.mark.parametrize(
    ("targets", "named"), [(["all"], "c_attn, c_proj, c_fc"), (["attention"], "attn.c_attn, attn.c_proj")]
)
def test_a_fused_layer_gets_a_note_whose_hint_keeps_the_rank(tmp_path, targets, named):
    write_config(tmp_path / "model", "gpt2")

    def compiled(adapter):
        plan = plan_for(tmp_path, adapter=adapter)
        return plan.adapters[0], [each for each in plan.diagnostics if each.code == "fused-rank"]

    split, (note,) = compiled(lora(rank=16, targets=targets))
    assert (note.severity, "rank 48" in note.message) == ("note", True)
    assert re.search(r"targets: \[(.*)\]", note.hint)[1] == named
    plain, notes = compiled(lora(rank=16, targets=named.split(", ")))
    assert (plain.modules, plain.split, notes) == (split.modules, (), [])
    assert compiled(NEMO)[1] == compiled(lora(merge=True))[1] == []

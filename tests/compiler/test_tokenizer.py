"""The `tokenizer` section in the compiler: its entries in the plan, a larger vocabulary, and token rows."""

import pytest

from shardplan import compile_plan, verify_plan
from shardplan.compiler.identity import settings_outside_job_id
from shardplan.reports.facts import tables_of
from shardplan.schemas.graph import ModelGraph, ModelLock
from shardplan.schemas.graph.families import OwnModule
from shardplan.schemas.graph.modules import Parameter, Plain
from shardplan.schemas.graph.probe import Probe
from shardplan.schemas.graph.sources import FolderSource
from shardplan.schemas.graph.tokenizer import PlannedTokenizer
from shardplan.schemas.origins import Extended, InitializedByModel
from shardplan.schemas.plan.adapters import token_rows_in
from shardplan.training.token_rows import without_token_rows
from tests.compiler.graphs import HEAD_TIE, decoder, job
from tests.token_records import new_tokens, with_record

LORA = {"scheme": "lora"}
UNTIED, TIED = decoder(), decoder(ties=[HEAD_TIE])


def compiled(lock=UNTIED, parallel=None, record=(), **sections):
    spec = job(parallel, **sections)
    return compile_plan(spec, with_record(lock, spec, **dict(record)))


def planned(*arguments, **options):
    plan = compiled(*arguments, **options).unwrap()
    assert verify_plan(plan) == ()
    return plan


def rows_of(*arguments, **options):
    return token_rows_in(planned(*arguments, **options).adapters)


def errors(result):
    return [(each.code, each.path) for each in result.failure()]


def test_the_plan_holds_the_record_with_its_paths_from_the_plan():
    spec = job(tokenizer={"source": "other"})
    lock = with_record(UNTIED, spec, source=FolderSource(path="other", has_weights=False), eos_id=2)
    plan = compile_plan(spec, lock, "../specs").unwrap()
    source = FolderSource(path="../specs/other", has_weights=False)
    assert plan.tokenizer == PlannedTokenizer(source=source, digest="files", size=100, eos_id=2, untrained_ids=())
    assert (plan.tokenizer_request.settings, plan.tokenizer_request.folder) == (spec.tokenizer, "../specs")
    assert planned().tokenizer_request is None


def test_a_record_of_other_settings_is_refused_and_a_missing_one_is_not():
    spec = job(tokenizer={"chat_template": "chatml"})
    assert errors(compile_plan(spec, with_record(UNTIED, job()))) == [("invalid-value", "tokenizer")]
    plan = compile_plan(spec, UNTIED).unwrap()
    assert plan.tokenizer is None
    assert plan.tokenizer_request.settings == spec.tokenizer


def test_only_a_language_model_takes_the_section():
    own = decoder(probe=None, family=OwnModule(vocab_size=100))
    assert errors(compile_plan(job(tokenizer={"eos_token": "</s>"}), own)) == [("invalid-value", "tokenizer")]


def test_the_job_id_follows_the_section_and_not_what_inspection_found():
    plain = compile_plan(job(adapter=LORA), UNTIED).unwrap()
    with_rows = planned(adapter=LORA, record={"untrained": (7, 9)})
    assert with_rows.job_id == planned(adapter=LORA, record={"untrained": None}).job_id == plain.job_id
    assert settings_outside_job_id(with_rows).items() - settings_outside_job_id(plain).items() == {
        ("the set of trained token rows", "[7, 9]")
    }
    sections = [{}, {"chat_template": "chatml"}, {"eos_token": "x"}, {"template_options": {"a": 1}}, new_tokens(1)]
    assert len({planned(tokenizer=section).job_id for section in sections}) == len(sections)


@pytest.mark.parametrize(("init", "origin"), [("pretrained", Extended), ("random", InitializedByModel)])
def test_new_tokens_extend_the_embedding_and_the_head(init, origin):
    plan = planned(model={"source": "model", "init": init}, tokenizer=new_tokens(3))
    grown = {each.name: type(each.origin) for each in plan.layout.parameters if each.shape == (103, 32)}
    assert grown == {"model.embed_tokens.weight": origin, "lm_head.weight": origin}
    assert (plan.model.vocab_size, plan.model.config, plan.adapters) == (103, UNTIED.graph.config, ())
    assert plan.summary.base_parameters == planned().summary.base_parameters + 2 * 3 * 32


def test_only_tokens_that_the_spec_brings_and_that_have_no_spare_row_extend_the_model():
    assert planned(record={"known": 110}).model.vocab_size == 100
    assert planned(record={"known": 90}, tokenizer=new_tokens(3)).model.vocab_size == 100
    assert planned(record={"known": 110}, tokenizer={"source": "other"}).model.vocab_size == 110


@pytest.mark.parametrize(("added", "is_split"), [(2, True), (3, False)])
def test_tensor_styles_follow_the_extended_vocabulary(added, is_split):
    layout = planned(parallel={"tensor": 2}, tokenizer=new_tokens(added)).layout
    assert ("lm_head" in {styled.name for styled in layout.tensor_styles}) == is_split


def test_a_model_with_a_second_table_of_tokens_is_not_extended():
    graph = ModelGraph(
        **UNTIED.graph.fields_except("modules", "parameters"),
        modules=(*UNTIED.graph.modules, Plain(kind="embedding", name="model.per_layer")),
        parameters=(*UNTIED.graph.parameters, Parameter(name="model.per_layer.weight", shape=(100, 4))),
    )
    (error,) = compiled(ModelLock(source=UNTIED.source, graph=graph), tokenizer=new_tokens(1)).failure()
    assert "model.per_layer.weight also has a row for each token" in error.message


@pytest.mark.parametrize(
    ("record", "sections", "ids", "only_if_labelled"),
    [
        ({"untrained": (7, 9), "labelled_ids": (2, 9)}, {}, (9,), True),
        ({"untrained": (9, 105), "known": 110}, {}, (9,), True),
        ({"untrained": (9,)}, {"tokenizer": new_tokens(2)}, (9, 100, 101), False),
        ({"untrained": (9,)}, {"tokenizer": new_tokens(1, train=[5])}, (5, 100), False),
        ({"known": 90}, {"tokenizer": new_tokens(1)}, (90,), False),
        ({"known": 102}, {"tokenizer": {"source": "other"}}, (100, 101), False),
    ],
)
def test_which_rows_an_adapter_trains(record, sections, ids, only_if_labelled):
    rows = rows_of(adapter=LORA, record=record, **sections)
    assert (rows.ids, rows.only_if_labelled) == (ids, only_if_labelled)


@pytest.mark.parametrize(
    ("record", "sections"),
    [
        ({"labelled_ids": (2,)}, {"adapter": LORA}),
        ({"untrained": None, "labelled_ids": (2,)}, {"adapter": LORA}),
        ({"untrained": (9,)}, {}),
        ({"untrained": (9,)}, {"adapter": LORA, "tokenizer": {"train_tokens": []}}),
        ({"untrained": (9,)}, {"adapter": LORA, "model": {"source": "model", "init": "random"}}),
        ({"untrained": (9,)}, {"adapter": {"scheme": "mlp_head"}}),
    ],
)
def test_other_jobs_gain_no_rows(record, sections):
    assert rows_of(record=record, **sections) is None


@pytest.mark.parametrize(
    ("lock", "adapter", "tables"),
    [
        (UNTIED, LORA, {"embedding": "token_rows.embedding", "head": "token_rows.head"}),
        (TIED, LORA, {"embedding": "token_rows.embedding", "head": "token_rows.embedding"}),
        (UNTIED, {"scheme": "selective", "targets": ["embedding"]}, {"head": "token_rows.head"}),
        (TIED, {"scheme": "selective", "targets": ["embedding"]}, None),
        (UNTIED, {"scheme": "mlp_head"}, {"embedding": "token_rows.embedding"}),
    ],
)
def test_which_matrices_get_rows(lock, adapter, tables):
    rows = rows_of(lock, adapter=adapter, tokenizer=new_tokens(2))
    assert (rows and {matrix.role: matrix.rows for matrix in rows.matrices}) == tables


def test_rows_that_cannot_be_trained_are_refused():
    outside = compiled(adapter=LORA, record={"known": 110}, tokenizer={"train_tokens": ["105"]})
    assert errors(outside) == [("invalid-value", "tokenizer.train_tokens")]
    uncalled = compiled(decoder(probe=Probe(uncalled=("lm_head",))), adapter=LORA, tokenizer=new_tokens(1))
    assert errors(uncalled) == [("adapter-conflict", "tokenizer")]


@pytest.mark.parametrize("parallel", [{}, {"shard": 3}, {"replicate": 2, "tensor": 2}])
def test_without_its_rows_a_plan_is_the_one_that_never_had_them(parallel):
    sections = {"adapter": LORA, "train": {"optimizer": {"weight_decay": 0.1}, "compile": False}}
    with_rows = planned(UNTIED, parallel, record={"untrained": (9,)}, **sections)
    never = planned(UNTIED, parallel, record={"untrained": None, "labelled_ids": (9,)}, **sections)
    assert without_token_rows(with_rows).fingerprint == never.fingerprint != with_rows.fingerprint
    assert without_token_rows(never) is never


def test_explain_shows_the_rows():
    tables = {table.title: table.rows for table in tables_of(planned(adapter=LORA, tokenizer=new_tokens(2)))}
    assert ("lm_head.weight", "token rows", "bf16") in tables["Adapter coverage"]
    choices = {subject: choice for subject, choice, _ in tables["Automatic choices"]}
    assert choices["token_rows"] == "<new0>, <new1> in the embedding and the head"
    assert choices["vocabulary"] == "extended from 100 to 102 tokens"

"""What holds of any job that adds tokens, or whose model has tokens that it never trained."""

import json
from pathlib import Path

from hypothesis import strategies as st

from shardplan import verify_plan
from shardplan.files.formats import parse_plan, to_json
from shardplan.schemas.graph.families import LanguageModel
from shardplan.schemas.origins import Extended, RowsOf
from shardplan.schemas.plan.adapters import spec_adapters, token_rows_in
from shardplan.training.token_rows import without_token_rows
from tests.compiler.job_strategies import DrawnJob, jobs
from tests.compiler.model_strategies import DrawnModel, language_models
from tests.compiler.short_runs import for_all
from tests.token_records import new_tokens, with_record


@st.composite
def jobs_with_tokens(draw):
    """A job without its tokenizer's record, and the same job with it."""
    job = draw(jobs(of=language_models().filter(lambda model: isinstance(model.lock.graph.family, LanguageModel))))
    # A weight that is tied to the embedding by chance would have to grow with it.
    ends = {job.lock.graph.embedding, job.lock.graph.head}
    ties = ({name.rpartition(".")[0] for name in each.names} for each in job.lock.graph.parameters)
    can_grow = all(tie <= ends or tie.isdisjoint(ends) for tie in ties)
    job = job.changed(tokenizer=new_tokens(draw(st.sampled_from([0, 1, 4])) if can_grow else 0))
    untrained = draw(st.sampled_from([(3,), (0, 4, 5), ()]))
    model = DrawnModel(
        f"{job.model.recipe} with {job.spec.tokenizer!r} and the untrained {untrained}",
        with_record(job.lock, job.spec, untrained=untrained),
    )
    return job, DrawnJob(model, job.sections)


def for_every_pair(test):
    return for_all(80, pair=jobs_with_tokens())(test)


@for_every_pair
def test_the_plan_is_verified_survives_json_and_keeps_the_job_id(pair):
    uninspected, job = pair
    assert verify_plan(job.plan) == ()
    assert parse_plan(Path("plan.json"), json.loads(to_json(job.plan))) == job.plan
    assert job.plan.job_id == uninspected.plan.job_id


@for_every_pair
def test_each_new_token_has_a_trained_row_in_the_embedding(pair):
    _, job = pair
    plan, graph = job.plan, job.lock.graph
    new_ids = {token.id for token in plan.tokenizer.new_tokens}
    assert plan.model.vocab_size == graph.vocab_size + len(new_ids)
    base_name = next(each.name for each in graph.parameters if f"{graph.embedding}.weight" in each.names)
    embedding = next(each for each in plan.layout.parameters if each.origin.base_name == base_name)
    assert embedding.shape[0] == plan.model.vocab_size
    rows = token_rows_in(plan.adapters)
    has_rows = rows is not None and base_name in {matrix.base_name for matrix in rows.matrices}
    assert not (has_rows and embedding.trainable)
    assert not new_ids or embedding.trainable or (has_rows and new_ids <= set(rows.ids))


@for_every_pair
def test_rows_do_not_decay_and_can_be_taken_out(pair):
    _, job = pair
    tables = {each.name for each in job.plan.layout.parameters if isinstance(each.origin, RowsOf)}
    assert all(group.weight_decay == 0 for group in job.plan.parameter_groups if tables & set(group.parameters))
    without = without_token_rows(job.plan)
    assert verify_plan(without) == ()
    assert (without.job_id, without.adapters) == (job.plan.job_id, spec_adapters(job.plan.adapters))
    assert set(job.plan.layout.parameters) - set(without.layout.parameters) == {
        each for each in job.plan.layout.parameters if each.name in tables
    }


def test_the_jobs_reach_every_kind_of_rows_and_an_extended_weight():
    kinds, origins = set(), set()

    @for_every_pair
    def collect(pair):
        plan = pair[1].plan
        origins.update(type(each.origin) for each in plan.layout.parameters)
        if rows := token_rows_in(plan.adapters):
            kinds.update({rows.only_if_labelled, (len(rows.matrices), len(rows.weights))})

    collect()
    assert {Extended, RowsOf} <= origins
    assert kinds == {False, True, (1, 1), (2, 1), (2, 2)}

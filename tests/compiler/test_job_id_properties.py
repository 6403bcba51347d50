"""The job id follows the maths of a job, and nothing else."""

import pytest

from tests.compiler.adapter_strategies import OPTIONS
from tests.compiler.graphs import decoder
from tests.compiler.job_strategies import DrawnJob, jobs, jobs_with_the_same_maths
from tests.compiler.model_strategies import DrawnModel, inspected, language_models
from tests.compiler.short_runs import for_all


@for_all(40, pair=jobs_with_the_same_maths(count=2))
def test_the_job_id_ignores_the_cluster_the_layout_and_resumable_settings(pair):
    one, other = pair
    assert one.plan.job_id == other.plan.job_id


def _with_other_maths(job):
    """No strategy draws these values."""
    spec, optimizer = job.spec, job.sections["train"]["optimizer"]
    yield job.changed(precision="bf16" if spec.precision == "fp32" else "fp32", cluster={"device": "h100-80gb"})
    yield job.changed(model={"init": "random" if spec.model.init == "pretrained" else "pretrained"})
    yield DrawnJob(job.model.changed(config='{"rope_theta": 5}'), job.sections)
    yield job.changed(data={"path": "other"})
    for data in ({}, {"max_length": 9}, {"subset": "a"}, {"columns": {"text": "a"}}, {"eval": {"fraction": 0.3}}):
        yield job.changed(data={"path": "another"} | data)
    for data in ({"limit": 9}, {"ignore_columns": ["a"]}, {"eval": {"rows": 7}}, {"eval": {"rows": 8}}):
        yield job.changed(data={"path": "another"} | data)
    yield job.changed(data={"path": "another", "deduplicate": True})
    for weight in (None, 2, 3):
        yield DrawnJob(
            job.model, job.sections | {"data": {"sources": [{"path": "a", "weight": weight}, {"path": "b"}]}}
        )
    size = {"batch_tokens": 999} if spec.train.batch_tokens else {"batch_size": 9}
    for train in ({"seed": 9}, size, {"clip": {"max_norm": 9}}, {"schedule": {"warmup_steps": 9}}):
        yield job.changed(train=train)
    adam, momentum = [{"betas": (0.1, 0.2)}, {"eps": 0.1}], [{"momentum": 0.1}]
    own = {"sgd": momentum, "muon": [*adam, *momentum, {"ns_steps": 9}]}.get(optimizer["name"], adam)
    if optimizer["name"] == "muon":
        own.append({"scaling": "adamw" if "scaling" in optimizer else "spectral"})
    own.append({"master_weights": not optimizer.get("master_weights", True)})
    own += [{"groups": [{"targets": group["targets"], "lr_ratio": 9}]} for group in optimizer.get("groups", ())]
    for setting in ({"lr": 9}, {"weight_decay": 9}, *own):
        yield job.changed(train={"optimizer": optimizer | setting})
    yield job.changed(train={"optimizer": {"name": "sgd" if optimizer["name"] == "adamw" else "adamw"}})
    if hasattr(spec.objective, "beta"):
        yield DrawnJob(job.model, job.sections | {"objective": {**dict(spec.objective), "beta": 9}})
    if spec.train.router_loss:
        yield job.changed(train={"router_loss": job.sections["train"]["router_loss"] | {"coefficient": 9}})


@for_all(10, job=jobs(of=language_models()))
def test_each_change_to_the_maths_gives_another_job_id(job):
    ids = [each.plan.job_id for each in (job, *_with_other_maths(job))]
    assert len(set(ids)) == len(ids)


def _job_id(scheme, **options):
    model = inspected("unet") if scheme == "sdlora" else DrawnModel("decoder()", decoder())
    needed = {"targets": ["norms"]} if scheme == "selective" else {}
    adapter = {"scheme": scheme} | needed | options
    return DrawnJob(model, {"model": {"source": "model"}, "cluster": {"device": "cpu"}, "adapter": adapter}).plan.job_id


# A value other than the default for each option that changes what is learned.
_LEARNED_DIFFERENTLY = {
    "init_from": "earlier/adapter",
    "layers": [0],
    "targets": ["attention"],
    "exclude": ["mlp"],
    "rank": 3,
    "alpha": 3,
    "network_alpha": 3,
    "rslora": True,
    "dora": True,
    "variant": "nemo",
    "dropout": 0.1,
    "dropout_position": "post",
    "weight_tying": True,
    "norm_position": "post",
    "virtual_tokens": 3,
    "embedding_dim": 3,
    "bottleneck_dim": 3,
    "out_features": 3,
}


@pytest.mark.parametrize(("option", "value"), _LEARNED_DIFFERENTLY.items())
def test_an_adapter_option_that_changes_the_maths_changes_the_job_id(option, value):
    schemes = [scheme for scheme in OPTIONS if option in OPTIONS[scheme]]
    assert schemes
    assert [scheme for scheme in schemes if _job_id(scheme, **{option: value}) == _job_id(scheme)] == []


def test_each_scheme_has_its_own_job_id_whether_or_not_it_is_merged():
    ids = {scheme: _job_id(scheme) for scheme in OPTIONS}
    assert len(set(ids.values())) == len(ids)
    for scheme in (scheme for scheme in OPTIONS if "merge" in OPTIONS[scheme]):
        assert _job_id(scheme, merge=True) == ids[scheme]

import json
import os
import re
import subprocess
from string import Template

import pytest
from ruamel.yaml import YAML
from typer.testing import CliRunner

from shardplan import check_file, compile_file, read_spec
from shardplan.cli.app import app
from tests.jobs import write_config, write_rows
from tests.runs import save_tokenizer

ODD = 'it\'s "$(touch x)" `touch x` $$ ${local_rank}; # é\n#SBATCH --nodes=9'
SPEC = """\
model: {source: model, init: random}
cluster: {nodes: 2, devices_per_node: 8, device: h100-80gb}
data: {path: not-on-this-machine.jsonl}
output: "runs/7B\\n$(touch x)"
"""


def cli(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


@pytest.fixture
def plan(tmp_path):
    folder = write_config(tmp_path / ODD / "model", "llama").parent
    (folder / "job.yaml").write_text(SPEC)
    compile_file(folder / "job.yaml", folder / "plan.json").unwrap()
    return folder / "plan.json"


def torchrun_arguments(script, folder, shown='"$@"'):
    """What torchrun would get from the script, with stand-ins for the cluster's programs."""
    programs = {"torchrun": f'printf "%s\\0" {shown}', "scontrol": "echo node1; echo node2", "srun": 'shift 2; "$@"'}
    for name, body in programs.items():
        (folder / name).write_text(f"#!/bin/sh\n{body}\n")
        (folder / name).chmod(0o755)
    slurm = {"SLURM_JOB_NODELIST": "node[1-2]", "SLURM_JOB_ID": "7", "SLURM_CPUS_ON_NODE": "4"}
    environment = {"PATH": f"{folder}:{os.environ['PATH']}", "MASTER_ADDR": "node1", **slurm}
    result = subprocess.run(["bash", "-c", script], env=environment, cwd=folder, capture_output=True, check=True)
    assert not (folder / "x").exists()
    return result.stdout.decode().split("\0")[:-1]


def as_torchrun_reads(arguments):
    from torch.distributed.run import parse_args

    parsed = parse_args(arguments)
    assert (parsed.nnodes, parsed.nproc_per_node, parsed.module, parsed.training_script) == (
        "2",
        "8",
        True,
        "shardplan",
    )
    return parsed, [Template(each).safe_substitute(local_rank=0) for each in parsed.training_script_args]


@pytest.mark.parametrize("launcher", ["torchrun", "slurm"])
def test_a_script_gives_torchrun_the_plans_path_whatever_it_holds(plan, tmp_path, launcher):
    script = cli("launch", plan, "--format", launcher).stdout
    parsed, command = as_torchrun_reads(torchrun_arguments(script, tmp_path))
    assert (parsed.rdzv_endpoint, command) == ("node1:29500", ["run", str(plan)])
    if launcher == "slurm":
        options = re.findall("#SBATCH (.*)", script.partition("set -e")[0])
        assert {"--job-name=job-7b-touch-x", "--nodes=2", "--gpus-per-node=8"} <= set(options)


def test_a_host_stays_text(plan, tmp_path):
    parsed, _ = as_torchrun_reads(torchrun_arguments(cli("launch", plan, "--host", ODD).stdout, tmp_path))
    assert parsed.rdzv_endpoint == f"{ODD}:29500"


def test_a_kubernetes_job(plan, tmp_path):
    text = cli("launch", plan, "--format", "kubernetes", "--image", ODD, "--volume", f"no:{tmp_path}").stdout
    service, job = YAML(typ="safe").load_all(text)
    pod = job["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    assert service["metadata"]["name"] == pod["subdomain"] == job["metadata"]["name"] == "job-7b-touch-x"
    assert job["spec"]["completions"] == 2
    assert container["resources"]["limits"] == {"nvidia.com/gpu": 8, "rdma/ib": 1}
    assert container["securityContext"] == {"capabilities": {"add": ["IPC_LOCK"]}}
    assert container["image"] == ODD and 'claimName: "no"' in text
    expanded = [
        re.sub(r"\$\$|\$\(.*?\)", lambda found: "$" if found[0] == "$$" else "1", each) for each in container["command"]
    ]
    parsed, command = as_torchrun_reads(expanded[1:])
    assert (parsed.node_rank, command) == (1, ["run", str(plan)])


def container_of(plan, *options):
    result = cli("launch", plan, "--format", "kubernetes", "--image", "i", "--volume", f"c:{plan.parents[1]}", *options)
    _, job = YAML(typ="safe").load_all(result.stdout)
    return job["spec"]["template"]["spec"]["containers"][0]


@pytest.mark.parametrize(
    ("options", "limits"),
    [
        (["--rdma", "vpc.amazonaws.com/efa=32"], {"nvidia.com/gpu": 8, "vpc.amazonaws.com/efa": 32}),
        (["--rdma", "none"], {"nvidia.com/gpu": 8}),
        (["--set", "cluster.nodes=1"], {"nvidia.com/gpu": 8}),
        (["--set", "cluster.device=mi300x"], {"amd.com/gpu": 8, "rdma/ib": 1}),
        (["--set", "cluster.device=cpu"], {}),
    ],
)
def test_pods_request_rdma_where_gpus_span_nodes(plan, options, limits):
    container = container_of(plan.with_name("job.yaml"), *options)
    assert container["resources"]["limits"] == limits
    assert ("securityContext" in container) == (len(limits) == 2)


def test_pods_share_a_cache_and_get_the_token_only_from_a_secret(plan, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_private")
    default, chosen = container_of(plan), container_of(plan, "--hf-home", f"/{ODD}", "--hf-secret", "hub:read")
    assert "hf_private" not in str(default)
    assert default["env"][1:] == [
        {"name": "HF_HOME", "value": f"{plan.parents[1]}/huggingface"},
        {"name": "HF_TOKEN", "valueFrom": {"secretKeyRef": {"name": "hf-token", "key": "token", "optional": True}}},
    ]
    assert chosen["env"][1]["value"] == "/" + ODD.replace("$", "$$")
    assert chosen["env"][2]["valueFrom"]["secretKeyRef"] == {"name": "hub", "key": "read", "optional": False}


@pytest.mark.parametrize(
    ("option", "value"),
    [("--hf-secret", "hf_private"), ("--rdma", "infiniband"), ("--rdma", "rdma/ib=0"), ("--hf-home", "relative")],
)
def test_a_bad_option_is_refused_and_not_repeated(plan, tmp_path, option, value):
    result = cli("launch", plan, "--format", "kubernetes", "--image", "i", "--volume", f"c:{tmp_path}", option, value)
    assert result.exit_code == 2 and option in re.sub(r"\x1b\[[0-9;]*m", "", result.output)
    assert value not in result.output


@pytest.mark.parametrize("launcher", ["torchrun", "slurm"])
def test_a_script_gives_torchrun_the_cache(plan, tmp_path, launcher):
    script = cli("launch", plan, "--format", launcher, "--hf-home", f"/{ODD}").stdout
    assert torchrun_arguments(script, tmp_path, shown='"$HF_HOME"') == [f"/{ODD}"]


def test_slurm_lets_ranks_lock_as_much_memory_as_the_node_allows(plan, tmp_path):
    script = "ulimit -Sl 0\n" + cli("launch", plan, "--format", "slurm").stdout
    soft, hard = torchrun_arguments(script, tmp_path, shown='"$(ulimit -Sl)" "$(ulimit -Hl)"')
    assert soft == hard


@pytest.mark.parametrize(
    ("options", "missing"),
    [([], "--image"), (["--image", "i"], "--volume"), (["--image", "i", "--volume", "c:/shared"], "--plan-path")],
)
def test_kubernetes_asks_for_what_it_needs(plan, options, missing):
    result = cli("launch", plan, "--format", "kubernetes", *options)
    assert result.exit_code == 2 and missing in re.sub(r"\x1b\[[0-9;]*m", "", result.output)


def test_kubernetes_refuses_an_output_that_would_vanish_with_the_pod(plan, tmp_path):
    plan.with_name("job.yaml").write_text(SPEC.partition("output")[0] + "output: /scratch/run\n")
    options = ["--format", "kubernetes", "--image", "i", "--volume", f"c:{tmp_path}"]
    result = cli("launch", plan.with_name("job.yaml"), *options)
    assert result.exit_code == 2 and "/scratch/run" in result.output


def test_a_plan_that_cannot_run_gets_no_script(plan):
    plan.with_name("job.yaml").write_text(SPEC.partition("output")[0])
    assert "a run needs output" in str(cli("launch", plan.with_name("job.yaml")).exception)


def test_a_starting_spec_passes_as_written_and_with_every_option_switched_on(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_tokenizer(write_config(tmp_path / ODD, "llama", max_position_embeddings=512))
    write_rows(tmp_path / "007", [{"text": "a", "question": "b", "answer": "c"}] * 2)
    assert cli("init", ODD, "--data", "007", "--devices-per-node", 2, "-o", "jobs/job.yaml").exit_code == 0
    spec = tmp_path / "jobs" / "job.yaml"
    assert (read_spec(spec).model.source, read_spec(spec).data.path) == (f"../{ODD}", "../007")
    assert [found.code for found in check_file(spec).diagnostics] == ["no-weights"]
    spec.write_text(re.sub(r"(?m)^  # (\w+: )", r"  \1", spec.read_text()))
    assert check_file(spec).diagnostics == () and read_spec(spec).train.tensorboard


def test_init_overwrites_nothing_and_names_a_wrong_model_or_device(tmp_path):
    config = write_config(tmp_path, "llama") / "config.json"
    assert cli("init", tmp_path, "-o", config).exit_code == 2 and json.loads(config.read_text())
    assert "does not exist" in str(cli("init", tmp_path / "absent").exception)
    assert "did you mean h100-80gb" in str(cli("init", tmp_path, "--device", "h100-80g").exception)

"""Dynamo deployments in each version, topology and way of writing arguments."""

import json
import shlex
from pathlib import Path

from ruamel.yaml import YAML

from shardplan.schemas.serving import parse_mapping
from shardplan.serving.dynamo.deployment_file import edit_text
from shardplan.serving.dynamo.workers import find_worker
from shardplan.serving.engines import sglang, trtllm, vllm
from shardplan.serving.request import DeployRequest
from shardplan.serving.shapes import shape_of
from tests.serving.configs import dense

# Every mapping of up to 48 GPUs that divides 48 is valid for it, on every engine.
SHAPE = shape_of(dense(2, 6144, 48, 48, 6144, 49152, num_local_experts=96))
STYLES = ("items", "flow", "shell", "literal", "folded")


def _container(engine, arguments, style):
    words = ["--model" if engine == "vllm" else "--model-path", "acme/model", *arguments]
    line = f"python3 -m dynamo.{engine} {shlex.join(words)}"
    if style == "items":
        items = (f"  - {json.dumps(word) if not word.startswith('-') else word}" for word in words)
        return ["command:", "- python3", "- -m", f"- dynamo.{engine}", "args:", *items]
    if style == "flow":
        return [f"command: [python3, -m, dynamo.{engine}]", f"args: {json.dumps(words)}"]
    start = ["command: [/bin/sh, -c]", "args:"]
    if style == "shell":
        return [*start, f"- {json.dumps(line + ' 2>&1 | tee /tmp/log')}"]
    if style == "folded":
        return [*start, "- >-", *(f"  {part}" for part in line.replace(" --", "\n--").split("\n"))]
    script = "# don't buffer\nexport A='b c'\nexec " + line.replace(" --", " \\\n  --")
    return [*start, "- |", *(f"  {part}" for part in script.split("\n"))]


def _indented(lines, width):
    return [" " * width + line for line in lines]


def _member(version, name, role, container):
    if version == "v1alpha1":
        head = [f"{name}:", "  componentType: worker", *([f"  subComponentType: {role}"] if role else [])]
        limits = ["  resources:", "    limits:", '      gpu: "1"  # for one pod']
        return _indented([*head, *limits, "  extraPodSpec:", "    mainContainer:", *_indented(container, 6)], 4)
    head = [f"- name: {name}", f"  type: {role or 'worker'}", "  podTemplate:", "    spec:", "      containers:"]
    limits = ["resources:", "  limits:", '    nvidia.com/gpu: "1"  # for one pod']
    return _indented([*head, "      - name: sidecar", "      - name: main", *_indented(container + limits, 8)], 2)


def document(engine="vllm", arguments=(), version="v1beta1", style="items", disaggregated=False):
    container = _container(engine, arguments, style)
    roles = {"first": "prefill", "second": "decode"} if disaggregated else {"only": None}
    members = [line for name, role in roles.items() for line in _member(version, name, role, container)]
    head = ["# Serves the model.", f"apiVersion: nvidia.com/{version}", "kind: DynamoGraphDeployment", "spec:"]
    section = "  services:" if version == "v1alpha1" else "  components:"
    return "\n".join([*head, section, *members, "# The end.", ""])


def edit(text, label, phase="decode", shape=SHAPE, **more):
    return edit_text(Path("base.yaml"), text, DeployRequest("acme/model", shape, parse_mapping(label), phase, **more))


def applied(text, label, phase="decode", **more):
    return edit(text, label, phase, **more)[0]


def load(text):
    return YAML(typ="safe", pure=True).load(text)


def words_of(text, phase="decode"):
    """After the model's flag."""
    return list(find_worker(load(text), phase, None).call().arguments.words[2:])


def mapping_of(text, phase="decode"):
    call = find_worker(load(text), phase, None).call()
    return {"vllm": vllm, "sglang": sglang, "trtllm": trtllm}[call.engine.name].mapping_in(call.arguments)


def pods_of(text, phase="decode"):
    """Nodes, and GPUs on each."""
    worker = find_worker(load(text), phase, None)
    limits = (worker.member if worker.is_alpha else worker.container)["resources"]["limits"]
    gpus = limits["gpu" if worker.is_alpha else "nvidia.com/gpu"]
    assert isinstance(gpus, str)
    return worker.member.get("multinode", {"nodeCount": 1})["nodeCount"], int(gpus)

"""The commented spec that `shardplan init` writes."""

import textwrap

from shardplan.compiler.devices import GPUS
from shardplan.compiler.passes.cluster import resolve_cluster
from shardplan.files.quoting import plain_name, yaml_quoted
from shardplan.schemas.spec import Cluster


def starting_spec(source: str, name: str, data: str, cluster: Cluster) -> str:
    gpu = resolve_cluster(cluster).unwrap().gpu
    precision = "bf16" if gpu and gpu.bf16 else "fp32"
    devices = textwrap.fill(
        ", ".join(["cpu", *GPUS]), 110, initial_indent="  # ", subsequent_indent="  # ", break_on_hyphens=False
    )
    return f"""\
# Prove this spec with `shardplan check`, then train with `shardplan run`.
# Relative paths start at this file's folder. A line that is commented out shows an option.

model:
  source: {yaml_quoted(source)}
  # init: random

cluster:
{devices}
  device: {yaml_quoted(cluster.device)}
  nodes: {cluster.nodes}
  devices_per_node: {cluster.devices_per_node}

# auto picks the fastest layout that fits. Or give degrees, as in {{replicate: 2, shard: 4}}.
parallel: auto
# bf16 is the faster on a GPU that has it, and fp32 on most CPUs.
precision: {precision}

# Remove this section to train all of the weights.
adapter:
  scheme: lora
  rank: 16

# For chat rows on a base model that has no template:
# tokenizer: {{chat_template: chatml}}

data:
  # Rows of text, prompt and completion, messages, Alpaca or ShareGPT: JSONL, JSON, CSV, TSV, Parquet or .txt.
  # `shardplan preview` shows them as they will be trained.
  # For a hub dataset, write hf://datasets/OWNER/NAME.
  path: {yaml_quoted(data)}
  # columns: {{prompt: question, completion: answer}}
  # eval: {{fraction: 0.05}}
  # max_length: 512

train:
  # Examples in one optimizer step, over all devices.
  batch_size: 32
  # Or steps.
  epochs: 1
  # optimizer: {{name: adamw, lr: 1.0e-4, weight_decay: 0.01}}
  schedule: {{name: cosine, warmup_ratio: 0.03}}
  checkpoint_every: 200
  # tensorboard: true

# Running again resumes from this folder.
output: runs/{plain_name(name)}
"""

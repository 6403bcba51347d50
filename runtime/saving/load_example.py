"""The library that loads an export, and the lines of Python that do it."""

import json
from pathlib import Path
from typing import NamedTuple

from shardplan.schemas.names import generalize, leaf_of
from shardplan.schemas.objectives import Diffusion
from shardplan.schemas.plan import Plan
from shardplan.schemas.plan.adapters import ResolvedLora, qlora_in, scoring_head_in, tunes_whole_model
from shardplan.schemas.saved_adapter import OWN_CONFIG, PEFT_CONFIG

_FOLDER = '"path/to/this/folder"'
_NF4 = 'BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)'
_PEFT_CLASSES = {"CAUSAL_LM": "AutoPeftModelForCausalLM", "SEQ_CLS": "AutoPeftModelForSequenceClassification"}


class LoadExample(NamedTuple):
    library: str
    code: str


def _with_transformers(plan: Plan, architecture: str) -> str:
    if plan.model.remote_code:
        name, options = "AutoModelForCausalLM", ", trust_remote_code=True"
    else:
        name, options = architecture, ""
    imports = "" if plan.model.own_module else f"from transformers import {name}\n\n"
    return f"{imports}model = {name}.from_pretrained({_FOLDER}{options})"


def _with_peft(plan: Plan, folder: Path) -> str:
    if plan.model.own_module:
        return f"from peft import PeftModel\n\nmodel = PeftModel.from_pretrained(module, {_FOLDER})"
    name = _PEFT_CLASSES.get(json.loads((folder / PEFT_CONFIG).read_bytes())["task_type"], "AutoPeftModel")
    lines, arguments = [f"from peft import {name}", ""], [_FOLDER]
    if (qlora := qlora_in(plan.adapters)) and not qlora.prequantized:
        lines[1:] = ["from transformers import BitsAndBytesConfig", "", f"nf4 = {_NF4}"]
        arguments.append("quantization_config=nf4")
    if head := scoring_head_in(plan.adapters):
        arguments.append(f"num_labels={head.out_features}")
    if plan.model.remote_code:
        arguments.append("trust_remote_code=True")
    return "\n".join([*lines, f"model = {name}.from_pretrained({', '.join(arguments)})"])


def _with_shardplan(plan: Plan, folder: str = _FOLDER) -> str:
    arguments = [folder, *([f"base={_FOLDER}"] if tunes_whole_model(plan.adapters) else [])]
    if plan.model.own_module or isinstance(plan.objective, Diffusion):
        arguments.append("base=module")
    elif plan.model.remote_code:
        arguments.append("trust_remote_code=True")
    return f"import shardplan\n\nmodel = shardplan.load_adapted({', '.join(arguments)})"


def _leaves_linear_layers_whole(plan: Plan, qlora: ResolvedLora) -> bool:
    """Whether it may have `quantize: targets`, with matrices in the blocks that it did not adapt."""
    matrices = (each.name for each in plan.layout.parameters if each.origin.base_name and len(each.shape) == 2)
    has_whole = any(generalize(name) != name and leaf_of(name) == "weight" for name in matrices)
    return has_whole and set(qlora.quantized) <= set(qlora.modules)


def _transformers_loads_the_base(plan: Plan) -> bool:
    """With bitsandbytes it quantises every linear layer and no fused experts, and in 8 bits the activations too."""
    qlora = qlora_in(plan.adapters)
    if qlora is None:
        return True
    if qlora.quantized_experts or qlora.quantized_as == "int8":
        return False
    return qlora.prequantized or not _leaves_linear_layers_whole(plan, qlora)


def load_example(plan: Plan, folder: Path) -> LoadExample | None:
    """For the export in `folder`. None if it holds only tensors, which no library knows how to build a model for."""
    if (folder / "config.json").exists():
        architecture = plan.model.architecture
        if scoring_head_in(plan.adapters):
            (architecture,) = json.loads((folder / "config.json").read_bytes())["architectures"]
            if architecture == plan.model.architecture:  # transformers has no classifier for it
                return LoadExample("shardplan", _with_shardplan(plan, '"path/to/this/folder/adapter"'))
        return LoadExample("transformers", _with_transformers(plan, architecture))
    if (folder / PEFT_CONFIG).exists() and _transformers_loads_the_base(plan):
        if isinstance(plan.objective, Diffusion):
            return LoadExample("diffusers", f"pipeline.load_lora_weights({_FOLDER})")
        return LoadExample("peft", _with_peft(plan, folder))
    if (folder / OWN_CONFIG).exists():
        return LoadExample("shardplan", _with_shardplan(plan))
    return None

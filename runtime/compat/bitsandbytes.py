"""The parts of transformers' support for bitsandbytes that it does not export."""

from collections.abc import Sequence

from torch import nn
from transformers import Conv1D, PreTrainedModel
from transformers.quantizers.base import HfQuantizer
from transformers.quantizers.quantizers_utils import should_convert_module


def layers_that_transformers_quantizes(model: PreTrainedModel, skipped: Sequence[str] | None) -> list[str]:
    """`skipped` is the config's `llm_int8_skip_modules`."""
    asked = None if skipped is None else list(skipped)
    patterns = HfQuantizer.get_modules_to_not_convert(model, asked, model._keep_in_fp32_modules)  # type: ignore[arg-type]
    linears = (name for name, each in model.named_modules() if type(each) is nn.Linear or isinstance(each, Conv1D))
    return [name for name in linears if should_convert_module(name, patterns)]

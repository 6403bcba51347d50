"""A step waits for the device once, besides once for each dispatch to experts."""

from collections import Counter
from itertools import pairwise
from unittest.mock import patch

import pytest

from shardplan.runtime.parallel.experts import Dispatch
from shardplan.training import loop
from shardplan.training.step_loop import StepLoop
from tests.emulated.gpu.timeline import recorded_waits
from tests.emulated.twins import (
    EXPERT,
    QLORA,
    RECOMPUTE,
    REPLICATE,
    TENSOR,
    Job,
    as_installed,
    cases,
    on_its_card,
    run_plan,
)
from tests.jobs import LORA

pytestmark = pytest.mark.ranks(2)

QUICK = {
    "full": Job("llama", train=RECOMPUTE),
    "qlora": Job("llama", REPLICATE, adapter=QLORA | {"dropout": 0.1}),
    "expert, router loss": Job("qwen3_moe", EXPERT, train={"router_loss": {}}),
    "flex": Job("gpt_oss", EXPERT),
}
SLOW = {
    "dora": Job("llama", adapter=LORA | {"dora": True}),
    "tensor": Job("qwen3", TENSOR, adapter=LORA),
    "tensor, full": Job("tied_llama", TENSOR),
    "experts": Job("granitemoe", adapter=LORA),
    "tensor expert": Job("sparse_moe", TENSOR | {"expert": 2}, train=RECOMPUTE),
    "narrow values": Job("latent"),
    "soft cap": Job("gemma2"),
    "attention dropout": Job("gpt2"),
    "padded": Job("bart"),
    "hybrid": Job("convolving"),
    "ptuning": Job("llama", adapter={"scheme": "ptuning"}),
    "bloom": Job("bloom"),
    "mamba": Job("mamba"),
    "fp8": Job("llama", precision="fp8"),
    "compiled": Job("llama", train={"compile": True}),
    "t4": Job("mistral", card="t4", precision="fp32"),
}
JOBS = QUICK | SLOW


def waits_by_step(plan, folder):
    """A collective. For each step but the first and the last, its waits and how often it dispatched."""
    marks, update = [], StepLoop._update

    def marked_update(*arguments):
        marks.append((len(waits), dispatch.call_count))
        return update(*arguments)

    with (
        recorded_waits() as waits,
        patch.object(Dispatch, "_dispatch", autospec=True, side_effect=Dispatch._dispatch) as dispatch,
        patch.object(StepLoop, "_update", marked_update),
        patch.object(loop, "check_devices", lambda plan, *_: as_installed(plan)),
    ):
        loop.train(plan, folder)
    return [(waits[start[0] : end[0]], end[1] - start[1]) for start, end in pairwise(marks[1:])]


@pytest.mark.parametrize("name", cases(QUICK, SLOW))
def test_a_step_waits_once(name, tmp_path):
    with on_its_card(JOBS[name], tmp_path):
        steps = waits_by_step(run_plan(JOBS[name], tmp_path), tmp_path)
    assert len(steps) == 2
    for waits, dispatches in steps:
        places = Counter(f"{wait.place}: {wait.cause}" for wait in waits)
        in_dispatch = sum(wait.place.endswith(" in _dispatch") for wait in waits)
        assert (len(waits) - in_dispatch, in_dispatch) == (1, dispatches), places

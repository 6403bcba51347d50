"""The optimizers on an emulated GPU, against torch's own on the CPU."""

import pytest

from shardplan.verification.optimizer import compare_optimizer
from tests.emulated.twins import EXPERT, OFFLOAD, Job, cases, on_its_card

IN_BF16 = {"master_weights": False, "weight_decay": 0.1}
JOBS = {
    "muon": Job("qwen3_moe", EXPERT, train={"optimizer": {"name": "muon"} | IN_BF16}),
    "8 bits": Job("llama", train={"optimizer": {"name": "adamw_8bit"} | IN_BF16}),
    "offloaded muon": Job("llama", train={"optimizer": {"name": "muon"} | IN_BF16}, sharding=OFFLOAD),
    "offloaded 8 bits": Job("llama", train={"optimizer": {"name": "adamw_8bit"}}, sharding=OFFLOAD),
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", cases(["muon", "8 bits"], slow=["offloaded muon", "offloaded 8 bits"]))
def test_updates_match_torch(name, tmp_path):
    with on_its_card(JOBS[name], tmp_path) as plan:
        found = compare_optimizer(plan, tmp_path)
    assert found is None or (found and not [each for each in found if not each.ok])

"""The metrics of a preference objective."""

import torch


def reward_metrics(rewards: torch.Tensor) -> dict[str, float]:
    """`rewards` is (examples, 2): of the desirable and the undesirable answer, or NaN where there is none.

    A pair is right if its chosen answer has the higher reward, and a single answer if its reward has its label's sign.
    """
    if not len(rewards):
        return {}
    chosen, rejected = rewards.nanmean(dim=0).tolist()
    desirable, undesirable = rewards.nan_to_num().T
    accuracy = (desirable > undesirable).float().mean().item()
    return {"accuracy": accuracy, "margin": chosen - rejected, "chosen_reward": chosen, "rejected_reward": rejected}

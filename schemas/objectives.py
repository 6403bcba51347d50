"""The objectives: what an example is, and which loss is minimised on it. The kernels are chosen apart from this."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, Tag, model_validator

from shardplan.schemas.base import Count, Frozen, NonNegative, Positive, chosen_by

Scale = Annotated[Positive, Field(ge=1e-6, le=1e6)]
Weight = Annotated[NonNegative, Field(le=1e6)]


class Sft(Frozen):
    """Supervised fine-tuning: the cross-entropy of each labelled token, given the tokens before it."""

    name: Literal["sft"] = "sft"


class Scoring(Frozen):
    """A class or a number for the whole example, predicted by `mlp_head` at its last token."""

    name: Literal["scoring"] = "scoring"
    outputs: Count
    """With 1, the loss is the squared error. With more, it is the cross-entropy over that many classes."""


class Diffusion(Frozen):
    """The mean squared error of a UNet's prediction for a noised image."""

    name: Literal["diffusion"] = "diffusion"
    resolution: Count | None
    """The side of each image in pixels. None: the size that the UNet was made for."""


class Dpo(Frozen):
    """Direct preference optimisation: the chosen answer must gain more on the reference model than the rejected."""

    name: Literal["dpo"] = "dpo"
    beta: Scale = 0.1
    """The higher, the closer the model stays to the reference."""
    loss: Literal["sigmoid", "ipo"] = "sigmoid"
    label_smoothing: Annotated[NonNegative, Field(lt=0.5)] = 0.0
    """The share of pairs that are taken to be the wrong way round."""
    sft_weight: Weight = 0.0
    """Of the chosen answer's mean cross-entropy, which is added to the loss."""
    length_normalized: bool = False
    """An answer's log-ratio is the mean over its tokens, in place of the sum."""

    @model_validator(mode="after")
    def _smooths_only_sigmoid(self) -> Self:
        if self.label_smoothing and self.loss != "sigmoid":
            raise ValueError("should have loss: sigmoid to take label_smoothing")
        return self


class Orpo(Frozen):
    """The chosen answer's cross-entropy, and a term for its odds against the rejected one."""

    name: Literal["orpo"] = "orpo"
    beta: Scale = 0.1
    """The weight of the odds' term. The paper calls it lambda."""


class SimPo(Frozen):
    """The chosen answer's mean log-probability must pass the rejected one's by a margin."""

    name: Literal["simpo"] = "simpo"
    beta: Scale = 2.0
    gamma: Weight = 0.5
    """The margin, in the units of beta times a mean log-probability."""


class Kto(Frozen):
    """Kahneman-Tversky optimisation, on single answers that are each marked as good or bad."""

    name: Literal["kto"] = "kto"
    beta: Scale = 0.1
    desirable_weight: Scale = 1.0
    undesirable_weight: Scale = 1.0


class Reward(Frozen):
    """A reward model: a score at the last token, which must be higher for the chosen answer."""

    name: Literal["reward"] = "reward"
    center_weight: Weight = 0.0
    """Of the square of a pair's summed scores, which keeps the scores around 0."""


OnPairs = Dpo | Orpo | SimPo | Reward
OnPreferences = OnPairs | Kto
WithReference = Dpo | Kto
WithScores = Scoring | Reward
"""Their model has a scoring head, and predicts no tokens."""

Objective = Annotated[Sft | Scoring | Diffusion | OnPreferences, Field(discriminator="name")]

_InSpec = Annotated[
    Annotated[Sft, Tag("name=sft")]
    | Annotated[Dpo, Tag("name=dpo")]
    | Annotated[Orpo, Tag("name=orpo")]
    | Annotated[SimPo, Tag("name=simpo")]
    | Annotated[Kto, Tag("name=kto")]
    | Annotated[Reward, Tag("name=reward")],
    chosen_by("name", default="sft"),
]


def _named(value: object) -> object:
    return {"name": value} if isinstance(value, str) else value


AskedObjective = Annotated[
    _InSpec,
    BeforeValidator(_named, json_schema_input_type=_InSpec | Literal["sft", "dpo", "orpo", "simpo", "kto", "reward"]),
]
"""What a spec can ask for. A bare name stands for that objective with its defaults."""

"""A recipe's adapters: LoRA as peft builds it, and the model's own weights that are trained."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from shardplan.files.importers.peft import SCORING_HEADS, from_peft
from shardplan.files.importers.recipes.files import section_in_file
from shardplan.files.importers.recipes.section import RecipeSection
from shardplan.files.importers.translation import Entry
from shardplan.files.paths import under
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import Diagnostic
from shardplan.schemas.saved_adapter import PEFT_CONFIG

_SAVED_SETTINGS = "the adapter that training starts from has its own settings"


@dataclass
class LoraEntries:
    """The adapters of a recipe, each option with the recipe's key for it."""

    recipe: RecipeSection
    lora: Entry = field(default_factory=lambda: Entry("lora"))
    others: list[Entry] = field(default_factory=list)

    def give(self, ours: str, theirs: str, value: object) -> None:
        if value is not None:
            self.recipe.give(self.lora, ours, theirs, value)

    def switch_on(self, keys: Mapping[str, str]) -> None:
        """From the recipe's flags to ours."""
        for theirs, ours in keys.items():
            self.give(ours, theirs, self.recipe.flag(theirs) or None)

    def dropout(self, key: str, default: float, is_switched_off: bool) -> None:
        if is_switched_off:
            self.recipe.leave_out(key, f"{self.recipe.draft.peer} switches all dropout off for this objective")
        else:
            given = self.recipe.number(key)
            self.give("dropout", key, (default if given is None else given) or None)

    def quantize(self, key: str, bits: int, experts_key: str | None = None) -> None:
        """As bitsandbytes does, it leaves fused experts at full width unless `experts_key` is set."""
        self.lora.scheme = "qlora"
        self.lora.places["scheme"] = key
        self.give("bits", key, bits)
        if not (experts_key and self.recipe.flag(experts_key)):
            self.give("quantize_experts", experts_key or key, False)

    def also_train(self, key: str, names: Sequence[str]) -> None:
        """peft's `modules_to_save`. A reward model's head is always trained."""
        if names := [name for name in names if name not in SCORING_HEADS]:
            self.others.append(selective(self.recipe, key, names))
            message = f"if {key} names a tied weight, it is trained tied, where peft trains separate copies"
            self.recipe.report(codes.TIE_KEPT, key, message, "peft's ensure_weight_tying does the same")

    def start_from(self, key: str, folder: str) -> None:
        """As in peft, the saved adapter's settings count, if they are on this machine. `check` compares them."""
        config_file = f"{folder.rstrip('/')}/{PEFT_CONFIG}"
        if under(Path(), config_file).is_file() and (config := section_in_file(self.recipe, key, config_file)):
            self._take_settings(key, config)
        self.give("init_from", key, folder)
        for entry in self.others:
            self.recipe.give(entry, "init_from", key, self.lora.options["init_from"])

    def _take_settings(self, key: str, config: RecipeSection) -> None:
        found: list[Diagnostic] = []
        saved = from_peft(config.options | {"task_type": None}, found, spec_sets_rows=True)
        for each in found:
            if each.severity == "error":
                self.recipe.report(codes.RECIPE_UNSUPPORTED, key, config.label + each.message, each.hint)
        if not saved or saved[0].scheme != "lora":
            return
        stored = {name: value for name, value in self.lora.options.items() if name in ("bits", "quantize_experts")}
        replaced = (place for entry in (self.lora, *self.others) for place in entry.places.values())
        for place in dict.fromkeys(
            each for each in replaced if each not in map(self.lora.places.get, (*stored, "scheme"))
        ):
            self.recipe.leave_out(place, _SAVED_SETTINGS)
        for entry in saved:
            entry.options = {name: value for name, value in entry.options.items() if value}
            entry.places = dict.fromkeys(entry.options, key)
        self.lora.options, self.others = saved[0].options | stored, saved[1:]
        self.lora.places |= saved[0].places

    def put(self, key: str) -> None:
        """`key` is the one that asks for LoRA."""
        put_adapters(self.recipe, key, [self.lora, *self.others])


def selective(recipe: RecipeSection, key: str, targets: Sequence[str]) -> Entry:
    entry = Entry("selective", places={"scheme": key})
    recipe.give(entry, "targets", key, list(targets))
    return entry


def put_adapters(recipe: RecipeSection, key: str, entries: Sequence[Entry]) -> None:
    for index, entry in enumerate(entries):
        section = f"adapter.{index}" if len(entries) > 1 else "adapter"
        recipe.put(f"{section}.scheme", entry.places.get("scheme", key), entry.scheme)
        for ours, value in entry.options.items():
            is_copy = ours in ("rank", "alpha", "dropout", "targets", "init_from")
            recipe.put(f"{section}.{ours}", entry.places[ours], value, is_copy=is_copy)


def put_group(recipe: RecipeSection, key: str, group: Mapping[str, object]) -> None:
    """Adds weights with a learning rate of their own."""
    count = sum(each.startswith("train.optimizer.groups.") for each in recipe.draft.settings)
    recipe.put(f"train.optimizer.groups.{count}", key, dict(group))


def translate_lora_plus(recipe: RecipeSection) -> None:
    if ratio := recipe.number("loraplus_lr_ratio"):
        has_dora = any(key.endswith(".dora") for key in recipe.draft.settings)
        targets = ["lora_B", "lora_magnitude_vector"] if has_dora else ["lora_B"]
        put_group(recipe, "loraplus_lr_ratio", {"targets": targets, "lr_ratio": ratio})

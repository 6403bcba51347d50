"""The training settings, with every default filled in. No default depends on the layout."""

from collections.abc import Iterator

from shardplan.compiler.adapters import virtual_tokens
from shardplan.compiler.passes.optimizer import resolve_optimizer
from shardplan.compiler.results import Checked, unless
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import Diagnostic
from shardplan.schemas.graph import ModelGraph
from shardplan.schemas.graph.modules import Experts
from shardplan.schemas.graph.probe import Probe
from shardplan.schemas.objectives import OnPairs
from shardplan.schemas.plan.forward import Forward
from shardplan.schemas.plan.training import Epochs, PlannedRouterLoss, Steps, Training
from shardplan.schemas.spec import Spec
from shardplan.schemas.spec.data import Data
from shardplan.schemas.spec.train import Schedule, Train

DEFAULT_MAX_LENGTH = 2048
DEFAULT_BATCH_SIZE = 32
_SHORTEST_EXAMPLE = 2


def _position_table(graph: ModelGraph) -> int | None:
    """How many positions a fixed table holds; None if the model computes them as needed."""
    reserved = graph.probe.reserved_positions if isinstance(graph.probe, Probe) else None
    return None if reserved is None or graph.max_positions is None else graph.max_positions - reserved


def _router_loss(train: Train, batch_size: int | None, graph: ModelGraph) -> PlannedRouterLoss | None:
    routing = graph.probe.routing if isinstance(graph.probe, Probe) else None
    if train.router_loss is None or routing is None:
        return None
    return PlannedRouterLoss(
        coefficient=train.router_loss.coefficient or routing.coefficient,
        top_k=routing.top_k,
        batch_size=min(filter(None, (train.router_loss.batch_size, batch_size)), default=None),
    )


def _evaluation_errors(data: Data | None, training: Training) -> Iterator[Diagnostic]:
    needs_data: dict[str, object] = {"patience": training.patience}
    if data:
        needs_data = {"eval_every": training.eval_every, "keep_best": training.keep_best} | needs_data
    for key, is_set in needs_data.items():
        if is_set and not (data and data.eval):
            hint = "add data.eval, as in {path: valid.jsonl} or {fraction: 0.05}"
            yield codes.MISSING_KEY.at(f"train.{key}", f"{key} is set, and there is no data to evaluate on", hint)
    if training.patience and not training.eval_every:
        message = "patience counts evaluations, and this run evaluates only at its end"
        yield codes.MISSING_KEY.at("train.patience", message, "add train.eval_every, as in 100 or epoch")


def _errors(spec: Spec, training: Training, graph: ModelGraph) -> Iterator[Diagnostic]:
    prompt = virtual_tokens(spec)
    if (table := _position_table(graph)) is not None and training.max_length + prompt > table:
        length = f"max_length={training.max_length}" + (f", after {prompt} virtual tokens," if prompt else "")
        message = f"{length} is past the {table} positions of {graph.architecture}"
        hint = f"use at most {table - prompt}"
        if prompt and table - prompt < _SHORTEST_EXAMPLE:
            hint = f"lower virtual_tokens, which share the {table} positions with the example"
        yield codes.TOO_LONG.at("data.max_length", message, hint)
    if training.batch_tokens and training.example_tokens > training.batch_tokens:
        example = f"{'an example' if training.sequences == 1 else 'a pair'} of max_length={training.max_length}"
        message = f"{example} does not fit in batch_tokens={training.batch_tokens}"
        hint = f"raise it to at least {training.example_tokens}, or lower data.max_length"
        yield codes.INVALID_VALUE.at("train.batch_tokens", message, hint)
    if spec.data and (spec.data.min_length or 0) > training.max_length:
        message = f"min_length={spec.data.min_length} is above max_length={training.max_length}, so no example is left"
        yield codes.INVALID_VALUE.at("data.min_length", message, "lower it")
    yield from _evaluation_errors(spec.data, training)
    schedule, rate = training.schedule, training.learning_rate
    if schedule.min_lr and schedule.name == "constant":
        message = "a constant schedule never decays to min_lr"
        hint = "remove min_lr, or set the schedule's name to cosine, linear or wsd"
        yield codes.INVALID_VALUE.at("train.schedule.min_lr", message, hint)
    elif schedule.min_lr > rate:
        message = f"min_lr={schedule.min_lr:g} is above the learning rate of {rate:g}"
        hint = f"it is a rate, not a share of one: a tenth would be {rate / 10:.1e}"
        yield codes.INVALID_VALUE.at("train.schedule.min_lr", message, hint)
    if spec.train.router_loss and training.router_loss is None:
        has_experts = any(isinstance(module, Experts) for module in graph.modules)
        lack = "does not use the usual load-balancing loss" if has_experts else "has no routed experts"
        yield codes.NO_ROUTER_LOSS.at("train.router_loss", f"{graph.architecture} {lack}", "remove router_loss")
    elif training.router_loss and training.router_loss.coefficient == 0:
        message = f"the config of {graph.architecture} weighs the load-balancing loss by 0"
        yield codes.NO_ROUTER_LOSS.at("train.router_loss", message, "set a coefficient, such as 0.001")


def resolve_training(spec: Spec, graph: ModelGraph) -> Checked[Training]:
    train = spec.train
    positions = _position_table(graph) or graph.max_positions
    limit = positions - virtual_tokens(spec) if positions else DEFAULT_MAX_LENGTH
    sequences = 2 if isinstance(spec.objective, OnPairs) else 1
    in_a_step = train.batch_tokens // sequences if train.batch_tokens else DEFAULT_MAX_LENGTH
    default_length = min(DEFAULT_MAX_LENGTH, max(limit, 1), in_a_step)
    batch_size = None if train.batch_tokens else train.batch_size or DEFAULT_BATCH_SIZE
    asked_length = spec.data.max_length if spec.data else None
    training = Training(
        max_length=asked_length or default_length,
        sequences=sequences,
        batch_size=batch_size,
        batch_tokens=train.batch_tokens,
        length=Steps(steps=train.steps) if train.steps else Epochs(epochs=train.epochs or 1),
        seed=train.seed,
        optimizer=resolve_optimizer(spec),
        schedule=train.schedule,
        clip=train.clip,
        router_loss=_router_loss(train, batch_size, graph),
        checkpoint_every=train.checkpoint_every,
        keep_checkpoints=train.keep_checkpoints,
        eval_every=train.eval_every,
        tensorboard=train.tensorboard,
        wandb=train.wandb,
        mlflow=train.mlflow,
        keep_best=train.keep_best,
        background_checkpoints=train.background_checkpoints,
        timeout_seconds=train.timeout_seconds,
        patience=train.patience,
    )
    return unless(_errors(spec, training, graph), training)


def unbounded_padding(training: Training, forward: Forward) -> Iterator[Diagnostic]:
    """The router's batch runs at once. Padded to its longest example, a number of tokens can grow without limit."""
    if training.router_loss and training.router_loss.batch_size is None and forward.batching != "packed":
        message = "this model's examples are padded, so batch_tokens does not limit the memory of the router's batch"
        hint = "set router_loss.batch_size, or use train.batch_size"
        yield codes.MISSING_KEY.at("train.router_loss", message, hint)


def _schedule_advice(schedule: Schedule, steps: int) -> Iterator[Diagnostic]:
    message = schedule.misfit_in(steps)
    if message and schedule.warmup_in(steps) > steps:
        yield codes.LONG_WARMUP.at("train.schedule.warmup_steps", message, "shorten it, or lr is never reached")
    elif message:
        yield codes.LONG_DECAY.at("train.schedule", message, "shorten the warm-up or the decay")


def length_advice(training: Training, graph: ModelGraph) -> Iterator[Diagnostic]:
    if isinstance(training.length, Steps):
        yield from _schedule_advice(training.schedule, training.length.steps)
    if graph.max_positions is not None and training.max_length > graph.max_positions:
        message = f"max_length={training.max_length} is past the {graph.max_positions} tokens the model was made for"
        yield codes.BEYOND_CONTEXT.at("data.max_length", message, "lower it, unless you mean to extend the context")

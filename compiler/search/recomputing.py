"""The quickest way to make one option fit: blocks that are recomputed in part or whole, and offloaded activations."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from shardplan.compiler.job import Job
from shardplan.compiler.search.option import Option

_INTERPOLATIONS = 3


class Allowance(NamedTuple):
    """What an option may use in order to fit."""

    spare_share: float
    """Of the device's room, what it must leave free."""
    offloads: bool


def with_least_recomputed(option: Option) -> Option:
    """As little as the spec allows, and nothing offloaded. No other choice is faster."""
    asked, blocks = option.estimator.job.spec.train.activation_checkpointing, option.estimator.footprint.blocks
    return option.recomputing(blocks if asked is True else 0, blocks if asked == "selective" else 0)


def may_offload(job: Job) -> bool:
    asked = job.spec.train.activation_offload
    return job.cluster.gpu is not None if asked == "auto" else asked


def uniform_choices(option: Option) -> list[Option]:
    """The choices that the spec allows in which all blocks are alike. The last one saves least."""
    if option.estimator.job.spec.train.activation_checkpointing != "auto":
        return [option]
    blocks = option.estimator.footprint.blocks
    selective = [option.recomputing(0, blocks)] if option.estimator.knows_selective else []
    return [option, *selective, option.recomputing(blocks, 0)]


def _offloading(option: Option) -> Iterator[Option]:
    """Unless the spec asks for it or gives the host's memory, only checkpointed blocks' inputs are offloaded."""
    job, blocks = option.estimator.job, option.estimator.footprint.blocks
    if not may_offload(job) or blocks < 2:
        return
    is_unlimited = job.spec.train.activation_offload is True or job.cluster.host_memory_bytes is not None
    for each in uniform_choices(option):
        if is_unlimited or each.settings.checkpointed_blocks:
            yield each.offloading()


def _must_offload(option: Option) -> bool:
    return option.estimator.job.spec.train.activation_offload is True and option.estimator.footprint.blocks > 1


def _fewest(with_count: Callable[[int], Option], blocks: int) -> Option:
    """The least count that fits, given that `blocks` does and 0 does not."""
    low, high = 0, blocks
    room = with_count(low).room
    bytes_at_low, bytes_at_high = with_count(low).tensor_bytes, with_count(high).tensor_bytes
    # Each block saves about as much as the last, so interpolation usually finds the count. If not, bisection does.
    for attempt in range(high):
        if high - low == 1:
            break
        share = (bytes_at_low - room) / (bytes_at_low - bytes_at_high) if attempt < _INTERPOLATIONS else 0.5
        guess = low + round(share * (high - low))
        middle = min(max(guess, low + 1), high - 1)
        size = with_count(middle).tensor_bytes
        if size <= room:
            high, bytes_at_high = middle, size
        else:
            low, bytes_at_low = middle, size
    return with_count(high)


def _frees_more_a_second(first: Option, second: Option, plain: Option) -> bool:
    freed, other_freed = (plain.tensor_bytes - each.tensor_bytes for each in (first, second))
    return freed * (second.seconds - plain.seconds) > other_freed * (first.seconds - plain.seconds)


def _on_device(option: Option) -> Option | None:
    choices = uniform_choices(option)
    whole, blocks = choices[-1], option.estimator.footprint.blocks
    # Recomputing a block has a peak of its own, so the option may fit without checkpointing, and not with it.
    if option.fits or not whole.fits:
        return option if option.fits else None
    selective = choices[1]
    if selective is whole or not _frees_more_a_second(selective, whole, option):
        return _fewest(lambda count: option.recomputing(count, 0), blocks)
    if selective.fits:
        return _fewest(lambda count: option.recomputing(0, count), blocks)
    return _fewest(lambda count: option.recomputing(count, blocks - count), blocks)


def fitted(option: Option, offloads: bool) -> Option | None:
    """`option` comes from `with_least_recomputed`. None: nothing makes it fit."""
    best = None if _must_offload(option) else _on_device(option)
    if offloads and best is not option:
        for each in _offloading(option):
            if (best is None or each.seconds < best.seconds) and each.fits:
                best = each
    return best


def smallest(option: Option) -> Option:
    """The choice that needs the least of the device's memory."""
    offloading = list(_offloading(option))[-1:]
    if _must_offload(option):
        return offloading[0]
    choices = [uniform_choices(option)[-1], *(each for each in offloading if each.estimator.fits_host(each.settings))]
    return min(choices, key=lambda each: each.tensor_bytes)

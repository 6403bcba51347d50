"""The spec's cluster, looked up in the table of devices."""

import re

from returns.result import Failure, Success

from shardplan.compiler.devices import GPUS, MAX_DEVICES
from shardplan.compiler.results import Checked
from shardplan.compiler.wording import either
from shardplan.schemas import codes
from shardplan.schemas.base import GIB
from shardplan.schemas.plan import PlannedCluster
from shardplan.schemas.spec import Cluster

_OTHER_BACKENDS = ("mps", "tpu", "xla", "xpu", "hpu", "npu")
# The words that people and drivers write around a card's name and size.
_DECORATION = re.compile(
    r"nvidia|geforce|tesla|amd|instinct|rtx|sxm\d?|pcie|nvl|oam|ac|hbm\de?"
    r"|blackwell|generation|server|workstation|edition"
)
_SIZE = re.compile(r"(\d{2,3})(g|gb|gib)?")
_USUAL_SIZES = {"h100": "h100-80gb"}


def _table_name(device: str) -> str:
    """`H200` means `h200-141gb`, since only one size of it exists."""
    sizes = [name for name in GPUS if name.partition("-")[0] == device.lower()]
    return sizes[0] if len(sizes) == 1 else _USUAL_SIZES.get(device.lower(), device.lower())


def _card_and_size(device: str) -> tuple[str, str | None]:
    words = [word for word in re.findall(r"[a-z0-9]+", device) if not _DECORATION.fullmatch(word)]
    size = _SIZE.fullmatch(words[-1]) if len(words) > 1 else None
    return "".join(words[:-1] if size else words).removeprefix("rtx"), size[1] if size else None


def _spelled_cards(device: str) -> list[str]:
    """The listed cards that the name may mean. A name that is merely close, as a10g is to a100, means another."""
    card, size = _card_and_size(device)
    same_card = [name for name in GPUS if _card_and_size(name)[0] == card]
    return [name for name in same_card if _card_and_size(name)[1] == size] or same_card


def _capability_of(device: str) -> str | None:
    names = [device] if device in GPUS else _spelled_cards(device)
    return GPUS[names[0]].compute_capability if names else None


def _hint_for_device(device: str) -> str:
    if same_card := _spelled_cards(device):
        return f"did you mean {either(same_card)}? Any other GPU needs memory_gib"
    return f"give its memory as cluster.memory_gib. That may be left out only for {either(['cpu', *GPUS])}"


def resolve_cluster(cluster: Cluster) -> Checked[PlannedCluster]:
    device = _table_name(cluster.device)
    memory_gib = cluster.memory_gib
    if memory_gib is None and device in GPUS:
        memory_gib = GPUS[device].memory_gib
    if cluster.devices > MAX_DEVICES:
        message = f"{cluster.devices} devices is past the limit of {MAX_DEVICES}"
        return Failure((codes.TOO_MANY_DEVICES.at("cluster", message, "lower nodes or devices_per_node"),))
    if device.startswith(_OTHER_BACKENDS):
        message = f"{cluster.device} is not supported: plans run on the CPU or through CUDA or ROCm"
        return Failure((codes.UNKNOWN_DEVICE.at("cluster.device", message, "use cpu, or name a GPU"),))
    if memory_gib is None and device != "cpu":
        hint = _hint_for_device(device)
        return Failure((codes.UNKNOWN_DEVICE.at("cluster.device", f"unknown device {cluster.device}", hint),))
    return Success(
        PlannedCluster(
            nodes=cluster.nodes,
            devices_per_node=cluster.devices_per_node,
            device=device,
            device_type="cpu" if device == "cpu" else "cuda",
            memory_bytes=None if memory_gib is None else max(int(memory_gib * GIB), 1),
            host_memory_bytes=None if cluster.host_memory_gib is None else int(cluster.host_memory_gib * GIB),
            network_gbps=cluster.network_gbps,
            compute_capability=None if device == "cpu" else cluster.compute_capability or _capability_of(device),
        )
    )

"""The devices that a cluster can name. docs/devices.md gives the source of each figure."""

from dataclasses import dataclass, replace

from shardplan.schemas.plan import PlannedCluster

MAX_DEVICES = 2**20
_GIGA, _TERA = 1e9, 1e12


@dataclass(frozen=True)
class Hardware:
    """Bandwidths are bytes a second for one device, in one direction."""

    memory_gib: float | None
    """What torch can allocate, rounded down."""
    bf16_flops: float
    fp32_flops: float
    memory_bandwidth: float
    link_bandwidth: float
    """To the other devices of its node."""
    network_bandwidth: float
    compute_capability: str | None = None
    host_bandwidth: float = 25 * _GIGA
    efficiency: float = 0.66
    """The share of the peak rate that a large matmul reaches."""
    attention_ceiling: float = 330 * _TERA
    """The most FLOP/s of torch's attention kernels, which lack the instructions that make newer cards faster."""
    elementwise_passes: int = 90
    """Bytes that norms, residuals and activation functions move for each byte of a block's hidden state, in a pass."""
    fused_away: float = 0.75
    """The share of those that compiling saves."""
    overhead_tokens: int = 384
    """Reading a matrix takes as long as multiplying it by this many tokens."""
    overlap: float = 0.8
    """The share of FSDP's communication that overlaps with compute, if the compute lasts long enough."""
    call_seconds: float = 100e-6
    """The host's time to launch one collective, which overlaps with nothing."""
    hop_seconds: float = 3e-6
    """The latency from one rank to the next."""


def _gpu(
    capability: str, memory_gib: float, bf16: float, fp32: float, memory: float, link: float, network: float
) -> Hardware:
    rates = (bf16 * _TERA, fp32 * _TERA, memory * _GIGA, link * _GIGA, network * _GIGA)
    return Hardware(memory_gib, *rates, compute_capability=capability)


# Compute capability; GiB; TFLOP/s in bf16 and fp32; GB/s of memory, inside a node and between nodes.
# A card without bf16 has its rate in fp16, which serving uses.
GPUS = {
    "v100-16gb": _gpu("7.0", 15.7, 125, 15.7, 900, 150, 12.5),
    "v100-32gb": _gpu("7.0", 31.7, 125, 15.7, 900, 150, 12.5),
    "t4-16gb": _gpu("7.5", 14.5, 65, 8.1, 320, 16, 12.5),
    "a100-40gb": _gpu("8.0", 39.3, 312, 19.5, 1555, 300, 25),
    "a100-80gb": _gpu("8.0", 79.1, 312, 19.5, 2039, 300, 25),
    "a10-24gb": _gpu("8.6", 21.9, 125, 31, 600, 32, 12.5),
    "a10g-24gb": _gpu("8.6", 21.9, 70, 35, 600, 32, 12.5),
    "a40-48gb": _gpu("8.6", 44.3, 150, 37, 696, 32, 25),
    "a6000-48gb": _gpu("8.6", 47.4, 155, 39, 768, 32, 25),
    "rtx3090-24gb": _gpu("8.6", 23.5, 71, 36, 936, 32, 25),
    "l4-24gb": _gpu("8.9", 21.9, 121, 30, 300, 32, 25),
    "l40-48gb": _gpu("8.9", 44.3, 181, 90, 864, 32, 25),
    "l40s-48gb": _gpu("8.9", 44.3, 362, 91, 864, 32, 25),
    "rtx4090-24gb": _gpu("8.9", 23.5, 165, 82, 1008, 32, 25),
    "rtx6000ada-48gb": _gpu("8.9", 47.3, 364, 91, 960, 32, 25),
    "h100-80gb": _gpu("9.0", 79.1, 989, 67, 3350, 450, 50),
    "h100-94gb": _gpu("9.0", 93.0, 835, 60, 3900, 64, 50),
    "h20-96gb": _gpu("9.0", 94.9, 148, 44, 4000, 450, 50),
    "h200-141gb": _gpu("9.0", 139.7, 989, 67, 4800, 450, 50),
    "gh200-96gb": _gpu("9.0", 94.4, 989, 67, 4000, 450, 25),
    "b200-180gb": _gpu("10.0", 178.3, 2250, 75, 8000, 900, 50),
    "gb200-186gb": _gpu("10.0", 183.9, 2500, 80, 8000, 900, 50),
    "b300-288gb": _gpu("10.3", 267.6, 2250, 75, 8000, 900, 100),
    "gb300-288gb": _gpu("10.3", 276.0, 2500, 80, 8000, 900, 100),
    "rtx5090-32gb": _gpu("12.0", 31.3, 210, 105, 1792, 64, 25),
    "rtxpro6000-96gb": _gpu("12.0", 94.9, 480, 120, 1597, 64, 25),
    "mi300x-192gb": _gpu("gfx942", 191.9, 1300, 163, 5300, 448, 50),
    "mi325x-256gb": _gpu("gfx942", 255.6, 1300, 163, 6000, 448, 50),
    "mi355x-288gb": _gpu("gfx950", 287.6, 2500, 157, 8000, 537, 50),
}
# One core a rank. gloo computes on the cores that the ranks use.
_CPU = Hardware(
    memory_gib=None,
    bf16_flops=200 * _GIGA,
    fp32_flops=100 * _GIGA,
    memory_bandwidth=12 * _GIGA,
    link_bandwidth=1.4 * _GIGA,
    network_bandwidth=1 * _GIGA,
    efficiency=1.0,
    elementwise_passes=48,  # the others stay in its caches
    fused_away=0.5,
    overhead_tokens=48,
    overlap=0.0,
    call_seconds=2e-3,
    hop_seconds=100e-6,
)


def hardware_of(cluster: PlannedCluster) -> Hardware:
    """A GPU that is not in the table is taken to be as fast as an A100."""
    hardware = _CPU if cluster.device_type == "cpu" else GPUS.get(cluster.device, GPUS["a100-80gb"])
    if cluster.network_gbps is None:
        return hardware
    node_bandwidth = cluster.network_gbps * _GIGA / 8
    return replace(hardware, network_bandwidth=node_bandwidth / cluster.devices_per_node)

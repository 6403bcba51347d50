"""Moves a whole tensor from one rank to others, in pieces that need little device memory."""

import torch
import torch.distributed as dist

from shardplan.schemas.plan.layout import GATHER_PIECE_BYTES


def broadcast_in_pieces(tensor: torch.Tensor, source: int, device: torch.device) -> None:
    """A collective. Fills a contiguous tensor, which may be on the host, with the bytes of rank `source`.

    A rank that does not need them passes a tensor on the meta device. The pieces travel through `device`.
    """
    for part in tensor.view(-1).view(torch.uint8).split(GATHER_PIECE_BYTES):
        if dist.get_rank() == source:
            dist.broadcast(part.to(device), source)
            continue
        piece = torch.empty_like(part, device=device)
        dist.broadcast(piece, source)
        if not part.is_meta:
            part.copy_(piece)

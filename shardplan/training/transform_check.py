"""Holds the model's own logits against the scale and cap that the chunked loss applies, without waiting for a GPU."""

import torch

from shardplan.runtime.conformance import plan_mismatch


class TransformCheck:
    """On a GPU, a mismatch is raised by a later micro-batch, once the device has got that far."""

    def __init__(self) -> None:
        self._pending: list[tuple[torch.Tensor, torch.cuda.Event]] = []

    @staticmethod
    def _require(is_alike: object) -> None:
        if not is_alike:
            raise plan_mismatch("it scales or caps its logits in another way")

    def compare(self, logits: torch.Tensor, expected: torch.Tensor) -> None:
        self._require(logits.shape == expected.shape)
        is_alike = torch.isclose(logits.float(), expected, rtol=1e-5, equal_nan=True).all()
        if not logits.is_cuda:
            self._require(is_alike)
            return
        on_host, copied = is_alike.to("cpu", non_blocking=True), torch.cuda.Event()
        copied.record()
        self._pending.append((on_host, copied))

    def raise_if_failed(self) -> None:
        while self._pending and self._pending[0][1].query():
            self._require(self._pending.pop(0)[0])

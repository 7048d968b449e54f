"""Tensors that are kept in host memory, and travel to and from a GPU without making the host wait."""

import torch

# torch rounds pinned memory up to a power of two, and reuses a freed block only for the same size.
PAGE_BYTES = 4 << 20


class HostCopy:
    """A tensor's values in pages. Copies are queued on the current stream, whose order alone makes them safe."""

    def __init__(self, tensor: torch.Tensor, for_gpu: bool) -> None:
        self._shape, self._dtype = tensor.shape, tensor.dtype
        self._pages = [
            torch.empty(len(part), dtype=part.dtype, pin_memory=for_gpu).copy_(part, non_blocking=True)
            for part in _in_pages(tensor.contiguous())
        ]
        self.nbytes = sum(1 << (page.nbytes - 1).bit_length() if for_gpu else page.nbytes for page in self._pages)

    def to(self, device: torch.device) -> torch.Tensor:
        tensor = torch.empty(self._shape, dtype=self._dtype, device=device)
        for part, page in zip(_in_pages(tensor), self._pages, strict=True):
            part.copy_(page, non_blocking=True)
        return tensor


def _in_pages(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return tensor.view(-1).split(PAGE_BYTES // tensor.itemsize)

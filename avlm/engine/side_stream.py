"""A second CUDA stream, on which a pass's copies and small kernels run beside the pass before it."""

from collections.abc import Callable

import torch


class SideStream:
    """On a CPU, it does its work at once."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None

    def catch_up(self) -> None:
        """Later work sees what the main stream has been given so far, such as new weights."""
        if self._stream is not None:
            self._stream.wait_stream(torch.cuda.current_stream(self._device))

    def run(self, work: Callable[..., torch.Tensor], *arguments: object) -> torch.Tensor:
        """The arguments lie on the host. What the main stream is given from now on waits for the result."""
        if self._stream is None:
            return work(*arguments)
        main = torch.cuda.current_stream(self._device)
        with torch.cuda.stream(self._stream):
            result = work(*arguments)
        main.wait_stream(self._stream)
        result.record_stream(main)
        return result

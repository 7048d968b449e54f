"""A second CUDA stream, on which a pass's copies and small kernels run beside the pass before it."""

from collections.abc import Callable
from functools import partial

import torch

Pending = Callable[[], torch.Tensor]  # gives a result to the main stream; the host doesn't wait for it


class SideStream:
    """On a CPU, the work is done when its result is asked for."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None

    def catch_up(self) -> None:
        """Later work sees what the main stream has been given so far, such as new weights."""
        if self._stream is not None:
            self._stream.wait_stream(torch.cuda.current_stream(self._device))

    def start(self, work: Callable[..., torch.Tensor], *arguments: object) -> Pending:
        """The arguments lie on the host."""
        if self._stream is None:
            return partial(work, *arguments)
        with torch.cuda.stream(self._stream):
            result = work(*arguments)
        return partial(_hand_over, result, self._stream.record_event())


def _hand_over(result: torch.Tensor, done: torch.cuda.Event) -> torch.Tensor:
    main = torch.cuda.current_stream(result.device)
    main.wait_event(done)
    result.record_stream(main)
    return result

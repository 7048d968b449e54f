"""Small helpers for running on a GPU without making the host wait."""

import gc
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from avlm.config import memory

DRIVER_BYTES = 768 << 20
_COPIERS = ThreadPoolExecutor(8, "copy")


def upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copies through pinned memory, since a copy from ordinary memory waits for all queued GPU work."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def upload_integers(integers: npt.ArrayLike, device: torch.device) -> torch.Tensor:
    return upload(torch.from_numpy(np.asarray(integers, dtype=np.int64)), device)


def upload_frames(frames: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Threads share the copying. Alone, the one that launches kernels would leave the GPU idle for 30 ms a clip."""
    if device.type != "cuda":
        return frames
    pinned = torch.empty(frames.shape, dtype=frames.dtype, pin_memory=True)
    copy_in_threads(pinned, frames)
    return pinned.to(device, non_blocking=True)


def copy_in_threads(target: torch.Tensor, source: torch.Tensor) -> None:
    """No thread is left holding the target: pinned memory that is freed during a capture fails the next pinning."""
    arrays = [target.numpy(), source.numpy()]
    list(_COPIERS.map(lambda place: np.copyto(arrays[0][place], arrays[1][place]), range(len(source))))
    arrays.clear()


def as_model_inputs(inputs: Mapping[str, torch.Tensor], model: torch.nn.Module) -> dict[str, object]:
    """Tensors on the model's device, floating-point ones in its dtype; anything else as it is."""
    parameter, placed = next(model.parameters()), dict[str, object](inputs)
    for name, value in inputs.items():
        if isinstance(value, torch.Tensor):
            placed[name] = value.to(parameter.device, parameter.dtype if value.is_floating_point() else None)
    return placed


def free_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return memory.available_bytes()
    torch.cuda.empty_cache()
    if torch.cuda.get_device_properties(device).is_integrated:  # CUDA would count the page cache as used
        return memory.available_bytes()
    return torch.cuda.mem_get_info(device)[0]


@contextmanager
def inference() -> Iterator[None]:
    """No autograd, and no cuDNN attention, which plans for about 37 ms on every sequence length that it hasn't seen."""
    backends = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    with torch.no_grad(), sdpa_kernel(backends), _whole_float32():
        yield


@contextmanager
def _whole_float32() -> Iterator[None]:
    """By default, cuDNN rounds a convolution's inputs to 10 bits. cuBLAS does if the program or a variable says so."""
    cudnn: Any = torch.backends.cudnn
    matmul = torch.backends.cuda.matmul

    def choose(convolutions: str, rnns: str, rounds_products: bool) -> None:
        cudnn.allow_tf32 = convolutions == "tf32"  # reading this raises unless all three flags agree
        cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision = convolutions, rnns
        if rounds_products != (matmul.fp32_precision == "tf32"):
            matmul.allow_tf32 = rounds_products

    before = cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision, matmul.fp32_precision == "tf32"
    choose("ieee", "ieee", False)
    try:
        yield
    finally:
        choose(*before)


@contextmanager
def host_kept_free(device: torch.device) -> Iterator[None]:
    """While a GPU answers, the cores decode, and the one thread that launches kernels must not pause.

    torch's threads would spin and wait for each other, and a full collection walks all that transformers has imported.
    """
    if device.type != "cuda":
        yield
        return
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
        torch.set_num_threads(threads)


@contextmanager
def room_kept_for_the_driver(device: torch.device) -> Iterator[None]:
    """torch empties its cache before it fills the card. Kernels, graphs, cuBLAS and NVDEC can't take memory from it."""
    if device.type != "cuda" or torch.cuda.get_device_properties(device).is_integrated:
        yield
        return
    (free, total), before = torch.cuda.mem_get_info(device), torch.cuda.get_per_process_memory_fraction(device.index)
    most = torch.cuda.memory_reserved(device) + max(0, free - DRIVER_BYTES)
    torch.cuda.set_per_process_memory_fraction(min(before, most / total), device.index)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(before, device.index)


class Download:
    """Small tensors on their way to the host."""

    def __init__(self, *tensors: torch.Tensor) -> None:
        self._tensors = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
        self._arrived = torch.cuda.Event(blocking=True) if tensors[0].is_cuda else None  # by default, waiting spins
        if self._arrived is not None:
            self._arrived.record(torch.cuda.current_stream(tensors[0].device))

    def wait(self) -> list[list[Any]]:
        if self._arrived is not None:
            self._arrived.synchronize()
        return [tensor.tolist() for tensor in self._tensors]

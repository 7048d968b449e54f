"""Whatever is sent to a GPU stays on the CPU."""

import sys
from contextlib import nullcontext
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from unittest.mock import MagicMock

import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode

CPU = torch.device("cpu")


def fake_module(name, **attributes):
    module = sys.modules[name] = ModuleType(name)
    vars(module).update(attributes, __spec__=ModuleSpec(name, None), __path__=[])
    return module


def _on_cpu(value):
    return CPU if isinstance(value, str | torch.device) and str(value).startswith("cuda") else value


class _StayOnTheCpu(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in (torch.Tensor.cuda, torch.Tensor.pin_memory, torch.Tensor.record_stream):
            return args[0]
        options = {key: _on_cpu(value) for key, value in (kwargs or {}).items() if key != "pin_memory"}
        return function(*map(_on_cpu, args), **options)


class _Stream:
    """Or an event. The CPU does everything in order, so there is nothing to wait for."""

    def __init__(self, *args, **kwargs):
        pass

    def __getattr__(self, name):
        return _Stream


def install():
    _StayOnTheCpu().__enter__()
    card = SimpleNamespace(major=9, minor=0, name="stand-in", multi_processor_count=1, total_memory=1 << 34)
    replacements = {
        "current_device": lambda: CPU,
        "get_device_properties": lambda *_: card,
        "get_device_capability": lambda *_: (card.major, card.minor),
        "is_current_stream_capturing": lambda: False,
        "stream": lambda _: nullcontext(),
        "synchronize": lambda *_: None,
        "nvtx": MagicMock(),
        **dict.fromkeys(("Stream", "Event", "current_stream", "default_stream"), _Stream),
    }
    vars(torch.cuda).update(replacements)

    exchange = dist.all_to_all_single

    def exchange_by_lists(output, tensor, output_split_sizes=None, input_split_sizes=None, **options):
        """Megatron turns the sizes into lists as it fetches them from the GPU."""
        sizes = [None if given is None else list(map(int, given)) for given in (output_split_sizes, input_split_sizes)]
        return exchange(output, tensor, *sizes, **options)

    dist.all_to_all_single = exchange_by_lists

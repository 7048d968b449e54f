"""Transformer Engine's modules as they are, with plain torch for their forward passes."""

import os
import sys
from importlib.metadata import version
from importlib.util import find_spec, module_from_spec
from unittest.mock import patch

import torch
import torch.distributed as dist
import torch.nn.functional as F

from tests.megatron.stand_ins.devices import fake_module


class _NativeName(type):
    """A class or enum of the native library. It can be named, and not called."""

    def __getattr__(cls, name):
        return _native_name(cls, name)

    def __call__(cls, *args, **kwargs):
        raise NotImplementedError(f"the kernel {cls.__name__} has no stand-in")

    def __int__(cls):
        return 0


def _native_name(owner, name):
    if name.startswith("__"):
        raise AttributeError(name)
    setattr(owner, name, _NativeName(name, (), {}))
    return getattr(owner, name)


def _import_without_native_code():
    versions = {"get_cudnn_version": 91000, "get_cublasLt_version": 130000, "get_num_cublas_streams": 1}
    native = fake_module("transformer_engine_torch", **{name: value.__int__ for name, value in versions.items()})
    native.__getattr__ = lambda name: _native_name(native, name)
    package = sys.modules["transformer_engine"] = module_from_spec(find_spec("transformer_engine"))
    package.__version__ = version("transformer-engine")
    with patch.dict("os.environ", NVTE_PROJECT_BUILDING="1"):
        import transformer_engine.common
    transformer_engine.common.load_framework_extension = lambda framework: None
    import transformer_engine.pytorch

    return transformer_engine.pytorch


def _normalise(x, weight, bias, eps):
    if bias is None:
        return F.rms_norm(x.float(), weight.shape, weight.float(), eps).to(x.dtype)
    return F.layer_norm(x, weight.shape, weight, bias, eps)


def _project(module, x, *extras):
    y = F.linear(x, module.weight)
    if module.parallel_mode == "row" and module.tp_size > 1:
        dist.all_reduce(y, group=module.tp_group)
    if module.return_bias:
        return y, module.bias, *extras
    y = y + module.bias if module.use_bias else y
    return (y, *extras) if extras else y


def _norm_and_project(module, x, **_):
    normed = _normalise(x, module.layer_norm_weight, module.layer_norm_bias, module.eps)
    return _project(module, normed, *[normed] * module.return_layernorm_output)


def _project_groups(module, x, sizes, **_):
    groups = x.split(list(map(int, sizes)))
    return torch.cat([F.linear(group, getattr(module, f"weight{number}")) for number, group in enumerate(groups)])


def _attend(module, query, key, value, mask, attn_mask_type, cu_seqlens_q=None, **_):
    """Tensors are (time, batch, head, width), or packed sequences with no batch axis."""
    assert mask is None
    assert query.dtype != torch.float32 or os.environ["NVTE_UNFUSED_ATTN"] == "1", "no other backend has float32"

    def attend(*tensors):
        heads_first = (tensor.movedim(0, -2) for tensor in tensors)
        seen = F.scaled_dot_product_attention(*heads_first, is_causal="causal" in attn_mask_type, enable_gqa=True)
        return seen.movedim(-2, 0).flatten(-2)

    if query.dim() == 4:
        return attend(query, key, value)
    lengths = cu_seqlens_q.diff().tolist()
    return torch.cat(list(map(attend, query.split(lengths), key.split(lengths), value.split(lengths))))


def install():
    engine = _import_without_native_code()
    engine.Linear.forward = lambda module, x, **_: _project(module, x)
    engine.LayerNormLinear.forward = _norm_and_project
    engine.GroupedLinear.forward = _project_groups
    engine.DotProductAttention.forward = _attend
    engine.RMSNorm.forward = lambda module, x: _normalise(x, module.weight, None, module.eps)
    engine.LayerNorm.forward = lambda module, x: _normalise(x, module.weight, module.bias, module.eps)
    base = engine.module.base.TransformerEngineBaseModule
    base.__init__ = patch("torch.cuda.is_available", lambda: True)(base.__init__)

    from megatron.core.distributed.fsdp import mcore_adapter_v1
    from megatron.core.extensions import transformer_engine as extension
    from megatron.core.tensor_parallel import random
    from megatron.core.transformer.moe import moe_utils

    extension.te_general_gemm = moe_utils.te_general_gemm = None  # Megatron then takes torch's
    if not torch.cuda.is_available():
        random.CudaRNGStatesTracker.fork = lambda *_: torch.random.fork_rng([])
        mcore_adapter_v1.FullyShardedDataParallelV1.sync_rng_states_across_tp_group = lambda _: None

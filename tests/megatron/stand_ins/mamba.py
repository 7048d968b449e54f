"""mamba-ssm's scan and gated norm: its own Triton kernels on a GPU, and plain torch on a CPU."""

import sys
from importlib.util import find_spec, module_from_spec

import torch
import torch.nn.functional as F

from tests.megatron.stand_ins.devices import fake_module


class GatedNorm(torch.nn.Module):
    def __init__(self, size, eps, group_size, norm_before_gate, device, dtype):
        super().__init__()
        assert not norm_before_gate
        self.weight = torch.nn.Parameter(torch.ones(size, dtype=dtype))
        self.eps, self.group_size = eps, group_size

    def forward(self, x, gate):
        groups = (x.float() * F.silu(gate.float())).unflatten(-1, (-1, self.group_size))
        return (F.rms_norm(groups, [self.group_size], eps=self.eps).flatten(-2) * self.weight).to(x.dtype)


def advance(state, x, dt, A, B, C, D, *, z, dt_bias, dt_softplus, **unused):
    """Changes `state` in place. x and dt are (batch, time, head, width); B and C are (batch, time, group, state)."""
    assert z is None and dt_softplus and all(value is None for value in unused.values())
    steps = F.softplus(dt.float() + dt_bias)[..., None]
    B, C = (tensor.float().repeat_interleave(x.shape[2] // tensor.shape[2], 2)[:, :, :, None] for tensor in (B, C))
    outputs = []
    for time in range(x.shape[1]):
        state.copy_(state * (steps[:, time] * A).exp() + steps[:, time] * x[:, time, ..., None] * B[:, time])
        outputs.append((state * C[:, time]).sum(-1))
    return (torch.stack(outputs, 1) + x * D).to(x.dtype)


def scan(x, dt, A, B, C, chunk_size, D, dt_bias, return_final_states, **options):
    state = torch.zeros(len(x), *x.shape[2:], B.shape[-1])
    y = advance(state, x, dt[..., None], A[:, None, None], B, C, D[:, None], dt_bias=dt_bias[:, None], **options)
    return (y, state) if return_final_states else y


def only_for_training(*arguments, **options):
    raise NotImplementedError


def import_real_kernels():
    """Passes over the package's `__init__`, which needs the compiled kernels of the older Mamba."""
    if (spec := find_spec("mamba_ssm")) is None:
        raise RuntimeError("on a GPU, these tests need mamba-ssm; see docs/megatron.md")
    sys.modules["mamba_ssm"] = module_from_spec(spec)


def install():
    fake_module("mamba_ssm", __version__="2.3.1")
    fake_module("mamba_ssm.ops.triton.layernorm_gated", RMSNorm=GatedNorm)
    kernels = {"mamba_chunk_scan_combined": scan, "mamba_split_conv1d_scan_combined": only_for_training}
    fake_module("mamba_ssm.ops.triton.ssd_combined", **kernels)


def install_in_megatron():
    from megatron.core.ssm import mamba_mixer

    mamba_mixer.selective_state_update = advance  # unlike Megatron's fallback, it reads the cached -exp(A_log)
    mamba_mixer.causal_conv1d_update = None  # Megatron then takes its own plain torch

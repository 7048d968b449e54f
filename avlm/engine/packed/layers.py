"""NemotronH's four kinds of layer behind one interface. Each wraps the stock module and owns its state."""

from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F

from avlm.engine.kernels.arguments import ExpertWeights, ScanWeights
from avlm.engine.packed.batch import Batch
from avlm.engine.replica import Replica


class Layer:
    """One block's mixer, run on packed tokens."""

    slot_bytes = 0  # of state, for each sequence
    token_bytes = 0  # of cache, for each token

    def __init__(self, mixer: Any, kernels: ModuleType, replica: Replica) -> None:
        self.mixer = mixer
        self.kernels = kernels
        self.replica = replica

    def allocate(self, slots: int, kv_tokens: int) -> None:
        """Makes room for state. No place is read before it is written, so none needs clearing."""

    def read_weights(self) -> object:
        """Renews its converted copies in place, as CUDA graphs hold addresses. Returns what decides its kernels."""

    def __call__(self, x: torch.Tensor, batch: Batch) -> torch.Tensor:
        raise NotImplementedError

    def partial_output(self, projection: Any, x: torch.Tensor) -> torch.Tensor:
        """This rank's term of a projection whose inputs are split. One rank adds the bias."""
        return F.linear(x, projection.weight, projection.bias if self.replica.split.dense.part == 0 else None)

    def output(self, projection: Any, x: torch.Tensor) -> torch.Tensor:
        return self.replica.summed(self.partial_output(projection, x), self.replica.split.tp)


class Mamba(Layer):
    """A Mamba-2 layer."""

    def __init__(self, mixer: Any, kernels: ModuleType, replica: Replica) -> None:
        super().__init__(mixer, kernels, replica)
        self._conv_weight, self._conv_bias, decay_rate, skip, step_bias = self._copies = self._converted()
        low, high = mixer.time_step_limit
        self._scan_weights = ScanWeights(decay_rate, skip, step_bias, (float(low), float(high)), mixer.n_groups)
        self.allocate(slots=1, kv_tokens=0)
        self.slot_bytes = self._conv_states.nbytes + self._states.nbytes

    def _converted(self) -> list[torch.Tensor]:
        mixer, conv = self.mixer, self.mixer.conv1d
        taps = conv.weight[:, 0].T.float().contiguous()
        bias = torch.zeros_like(taps[0]) if conv.bias is None else conv.bias.float()
        return [taps, bias, -mixer.A_log.float().exp(), mixer.D.float(), mixer.dt_bias.float()]

    def read_weights(self) -> None:
        for copy, values in zip(self._copies, self._converted(), strict=True):
            copy.copy_(values)

    def allocate(self, slots: int, kv_tokens: int) -> None:
        mixer, weight = self.mixer, self.mixer.conv1d.weight
        self._conv_states = weight.new_empty(slots, mixer.conv_kernel_size - 1, mixer.conv_dim)
        shape = (slots, mixer.num_heads, mixer.ssm_state_size, mixer.head_dim)
        self._states = weight.new_empty(shape, dtype=torch.float32)

    def __call__(self, x: torch.Tensor, batch: Batch) -> torch.Tensor:
        mixer = self.mixer
        widths = [mixer.intermediate_size, mixer.conv_dim, mixer.num_heads]
        gate, xbc, step = _linear(mixer.in_proj, x).split(widths, dim=1)
        convolved, y = x.new_empty(xbc.shape), x.new_empty(gate.shape)
        for group in batch.groups:
            self.kernels.convolve(xbc, convolved, self._conv_weight, self._conv_bias, self._conv_states, group)
            self.kernels.scan(convolved, step, y, self._scan_weights, self._states, group)
        normed = self.kernels.gated_norm(y, gate, mixer.norm.weight, mixer.n_groups, mixer.norm.variance_epsilon)
        return self.output(mixer.out_proj, normed)


class Attention(Layer):
    """An attention layer. NemotronH encodes no positions, so a prefix's keys serve all its rows as they are."""

    def __init__(self, mixer: Any, kernels: ModuleType, replica: Replica) -> None:
        super().__init__(mixer, kernels, replica)
        self._projections = (mixer.q_proj, mixer.k_proj, mixer.v_proj)
        self._qkv = torch.cat([projection.weight for projection in self._projections])
        self.read_weights()
        self.allocate(slots=0, kv_tokens=1)
        self.token_bytes = self._cache.nbytes

    def read_weights(self) -> None:
        """Makes the three weights views of the joined one, also if another wrapper has taken them since."""
        views = self._qkv.split([projection.out_features for projection in self._projections])
        for projection, view in zip(self._projections, views, strict=True):
            if not projection.weight.is_meta and not projection.weight.is_set_to(view):
                projection.weight.data = view.copy_(projection.weight.data)  # frees the separate copy

    def allocate(self, slots: int, kv_tokens: int) -> None:
        head_size = self.mixer.head_dim
        self._cache = self._qkv.new_empty(kv_tokens, 2, self.mixer.k_proj.out_features // head_size, head_size)

    def __call__(self, x: torch.Tensor, batch: Batch) -> torch.Tensor:
        queries, keys_and_values = F.linear(x, self._qkv).tensor_split([self.mixer.q_proj.out_features], dim=1)
        self._cache.flatten(1).index_copy_(0, batch.position, keys_and_values)
        mixed = x.new_empty(queries.shape)
        for tiles in batch.tile_sets:
            self.kernels.attend(queries, mixed, self._cache, tiles)
        return self.output(self.mixer.o_proj, mixed)


class Mlp(Layer):
    """A dense squared-ReLU layer."""

    def __call__(self, x: torch.Tensor, batch: Batch) -> torch.Tensor:
        return self.output(self.mixer.down_proj, self.kernels.squared_relu(_linear(self.mixer.up_proj, x)))


class Experts(Layer):
    """A mixture of routed experts, beside a shared one."""

    def __init__(self, mixer: Any, kernels: ModuleType, replica: Replica) -> None:
        super().__init__(mixer, kernels, replica)
        router = mixer.gate
        self._narrow_router = router.weight.to(mixer.experts.up_proj.dtype)
        self._weights = ExpertWeights(
            mixer.experts.up_proj,
            mixer.experts.down_proj,
            router.e_score_correction_bias.float(),
            router.top_k,
            router.norm_topk_prob,
            float(router.routed_scaling_factor),
            replica.split.experts.of(router.num_experts).start,
        )
        self.read_weights()

    def read_weights(self) -> bool:
        """Routing is in float32. Weights that are exact in the model's dtype get there on the tensor cores."""
        router = self.mixer.gate
        self._weights.choice_bias.copy_(router.e_score_correction_bias)
        narrow = self._narrow_router.copy_(router.weight)
        self._is_exact = narrow.is_cuda and narrow.dtype != torch.float32 and torch.equal(narrow.float(), router.weight)
        return self._is_exact

    def __call__(self, x: torch.Tensor, batch: Batch) -> torch.Tensor:
        if self._is_exact:
            router_logits = torch.mm(x, self._narrow_router.T, out_dtype=torch.float32)
        else:
            router_logits = F.linear(x.float(), self.mixer.gate.weight.float())
        mixer, split = self.mixer, self.replica.split
        # The latent projections are identities unless the model has latent experts.
        routed = self.kernels.mix_experts(mixer.fc1_latent_proj(x), router_logits, self._weights)
        inner = self.kernels.squared_relu(_linear(mixer.shared_experts.up_proj, x))
        shared = self.partial_output(mixer.shared_experts.down_proj, inner)
        if split.tp == split.ep * split.etp and isinstance(mixer.fc2_latent_proj, torch.nn.Identity):
            return self.replica.summed(routed.add_(shared), split.tp)  # one exchange serves both
        routed = mixer.fc2_latent_proj(self.replica.summed(routed, split.ep * split.etp))
        return routed.add_(self.replica.summed(shared, split.tp))


def _linear(module: Any, x: torch.Tensor) -> torch.Tensor:
    return F.linear(x, module.weight, module.bias)


LAYER_KINDS: dict[str, type[Layer]] = {
    "linear_attention": Mamba,
    "full_attention": Attention,
    "mlp": Mlp,
    "moe": Experts,
}

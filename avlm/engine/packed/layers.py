"""NemotronH's four kinds of layer behind one interface. Each wraps the stock module and owns its state."""

from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F

from avlm.engine.kernels.arguments import FP8, MOST_BACKLOG, ExpertWeights, ScanStates, ScanWeights
from avlm.engine.packed.batch import Batch
from avlm.engine.packed.quantised import linear, matrices_of
from avlm.engine.replica import Replica


class Layer:
    """One block's mixer, run on packed tokens."""

    slot_bytes = 0  # of state, for each sequence
    token_bytes = 0  # of cache, for each token

    def __init__(self, mixer: Any, kernels: ModuleType, replica: Replica, dtype: torch.dtype) -> None:
        self.mixer = mixer
        self.kernels = kernels
        self.replica = replica
        self.dtype = dtype  # of activations

    def allocate(self, slots: int, kv_tokens: int) -> None:
        """Makes room for state. No place is read before it is written, so none needs clearing."""

    def read_weights(self) -> None:
        """Renews its converted copies in place, as CUDA graphs hold addresses."""

    def by_slot(self) -> list[torch.Tensor]:
        """Its recurrent states."""
        return []

    def by_key(self) -> list[torch.Tensor]:
        """Its part of the KV pool."""
        return []

    def __call__(self, x: torch.Tensor, batch: Batch) -> torch.Tensor:
        raise NotImplementedError

    def linear(self, module: Any, x: torch.Tensor) -> torch.Tensor:
        return linear(self.kernels, module, x)

    def partial_output(self, projection: Any, x: torch.Tensor) -> torch.Tensor:
        """This rank's term of a projection whose inputs are split. One rank adds the bias."""
        return linear(self.kernels, projection, x, with_bias=self.replica.split.dense.part == 0)

    def output(self, projection: Any, x: torch.Tensor) -> torch.Tensor:
        return self.replica.summed(self.partial_output(projection, x), self.replica.split.tp)


class Mamba(Layer):
    """A Mamba-2 layer."""

    def __init__(self, mixer: Any, kernels: ModuleType, replica: Replica, dtype: torch.dtype) -> None:
        super().__init__(mixer, kernels, replica, dtype)
        self._conv_weight, self._conv_bias, decay_rate, skip, step_bias = self._copies = self._converted()
        low, high = mixer.time_step_limit
        self._scan_weights = ScanWeights(decay_rate, skip, step_bias, (float(low), float(high)), mixer.n_groups)
        self.allocate(slots=1, kv_tokens=0)
        self.slot_bytes = self._conv_states.nbytes + sum(part.nbytes for part in self._scan_states)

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
        inputs = mixer.intermediate_size + mixer.n_groups * mixer.ssm_state_size + mixer.num_heads
        backlogs = weight.new_empty(slots, MOST_BACKLOG, inputs, dtype=self.dtype)
        self._scan_states = ScanStates(weight.new_empty(shape, dtype=torch.float32), backlogs)

    def by_slot(self) -> list[torch.Tensor]:
        return [self._conv_states, *self._scan_states]

    def __call__(self, x: torch.Tensor, batch: Batch) -> torch.Tensor:
        mixer = self.mixer
        widths = [mixer.intermediate_size, mixer.conv_dim, mixer.num_heads]
        gate, xbc, step = self.linear(mixer.in_proj, x).split(widths, dim=1)
        convolved, y = x.new_empty(xbc.shape), x.new_empty(gate.shape)
        for group in batch.groups:
            self.kernels.convolve(xbc, convolved, self._conv_weight, self._conv_bias, self._conv_states, group)
            self.kernels.scan(convolved, step, y, self._scan_weights, self._scan_states, group)
        normed = self.kernels.gated_norm(y, gate, mixer.norm.weight, mixer.n_groups, mixer.norm.variance_epsilon)
        return self.output(mixer.out_proj, normed)


class Attention(Layer):
    """An attention layer. NemotronH encodes no positions, so a prefix's keys serve all its rows as they are."""

    def __init__(self, mixer: Any, kernels: ModuleType, replica: Replica, dtype: torch.dtype) -> None:
        super().__init__(mixer, kernels, replica, dtype)
        self._projections = (mixer.q_proj, mixer.k_proj, mixer.v_proj)
        weights = [projection.weight for projection in self._projections]
        is_plain = all(weight.dtype != FP8 for weight in weights)
        self._qkv = torch.cat(weights) if is_plain else None  # in FP8, each has scales of its own
        self.read_weights()
        self.allocate(slots=0, kv_tokens=1)
        self.token_bytes = self._cache.nbytes

    def read_weights(self) -> None:
        """Makes the three weights views of the joined one, also if another wrapper has taken them since."""
        if self._qkv is None:
            return
        views = self._qkv.split([projection.out_features for projection in self._projections])
        for projection, view in zip(self._projections, views, strict=True):
            if not projection.weight.is_meta and not projection.weight.is_set_to(view):
                projection.weight.data = view.copy_(projection.weight.data)  # frees the separate copy

    def allocate(self, slots: int, kv_tokens: int) -> None:
        keys, head_size = self.mixer.k_proj, self.mixer.head_dim
        self._cache = keys.weight.new_empty(kv_tokens, 2, keys.out_features // head_size, head_size, dtype=self.dtype)

    def by_key(self) -> list[torch.Tensor]:
        return [self._cache]

    def __call__(self, x: torch.Tensor, batch: Batch) -> torch.Tensor:
        if self._qkv is not None:
            queries, keys_and_values = F.linear(x, self._qkv).tensor_split([self.mixer.q_proj.out_features], dim=1)
        else:
            queries, keys, values = (self.linear(projection, x) for projection in self._projections)
            keys_and_values = torch.cat([keys, values], dim=1)
        self._cache.flatten(1).index_copy_(0, batch.position, keys_and_values)
        mixed = x.new_empty(queries.shape)
        for tiles in batch.tile_sets:
            self.kernels.attend(queries, mixed, self._cache, tiles)
        return self.output(self.mixer.o_proj, mixed)


class Mlp(Layer):
    """A dense squared-ReLU layer."""

    def __call__(self, x: torch.Tensor, batch: Batch) -> torch.Tensor:
        return self.output(self.mixer.down_proj, self.kernels.squared_relu(self.linear(self.mixer.up_proj, x)))


class Experts(Layer):
    """A mixture of routed experts, beside a shared one."""

    def __init__(self, mixer: Any, kernels: ModuleType, replica: Replica, dtype: torch.dtype) -> None:
        super().__init__(mixer, kernels, replica, dtype)
        router = mixer.gate
        self._router_terms = None
        if router.weight.is_cuda and dtype != torch.float32:
            self._router_terms = router.weight.new_empty(2, *router.weight.shape, dtype=dtype)
        self._weights = ExpertWeights(
            matrices_of(mixer.experts, "up_proj"),
            matrices_of(mixer.experts, "down_proj"),
            router.e_score_correction_bias.float(),
            router.top_k,
            router.norm_topk_prob,
            float(router.routed_scaling_factor),
            replica.split.experts.of(router.num_experts).start,
        )
        self.read_weights()

    def read_weights(self) -> None:
        router = self.mixer.gate
        self._weights.choice_bias.copy_(router.e_score_correction_bias)
        if self._router_terms is not None:
            rounded, rest = self._router_terms
            rest.copy_(router.weight - rounded.copy_(router.weight))

    def _router_logits(self, x: torch.Tensor) -> torch.Tensor:
        """In float32. Tensor cores take 16-bit numbers, so each weight goes in as the sum of two."""
        if self._router_terms is None:
            return F.linear(x.float(), self.mixer.gate.weight.float())
        return torch.add(*torch.mm(x, self._router_terms.flatten(0, 1).T, out_dtype=torch.float32).chunk(2, dim=1))

    def __call__(self, x: torch.Tensor, batch: Batch) -> torch.Tensor:
        mixer, split = self.mixer, self.replica.split
        inner = self.kernels.squared_relu(self.linear(mixer.shared_experts.up_proj, x))
        shared = self.partial_output(mixer.shared_experts.down_proj, inner)
        # The latent projections are identities unless the model has latent experts.
        routing = (mixer.fc1_latent_proj(x), self._router_logits(x), self._weights)
        if split.tp == split.ep * split.etp and isinstance(mixer.fc2_latent_proj, torch.nn.Identity):
            return self.replica.summed(self.kernels.mix_experts(*routing, shared), split.tp)  # one exchange for both
        routed = mixer.fc2_latent_proj(self.replica.summed(self.kernels.mix_experts(*routing), split.ep * split.etp))
        return routed.add_(self.replica.summed(shared, split.tp))


LAYER_KINDS: dict[str, type[Layer]] = {
    "linear_attention": Mamba,
    "full_attention": Attention,
    "mlp": Mlp,
    "moe": Experts,
}

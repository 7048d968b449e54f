"""From Megatron's layout of the weights to the hub's: unstacked, joined, and with rows in the hub's order."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any

from avlm.checkpoints.megatron.chunks import open_chunks
from avlm.checkpoints.megatron.index import Iteration
from avlm.checkpoints.stored import StoredTensor, concatenate
from avlm.errors import RefusedError
from avlm.families.omni import names
from avlm.families.omni.megatron_files.names import hub_name, without_wrappers

Named = tuple[str, StoredTensor]
ROUTED_EXPERTS = re.compile(r"(.*\.mlp\.experts)(?:\.experts)?\.(linear_fc\d\.(?:weight|bias))(\d*)")
_STACKED_BLOCKS = re.compile(r"(vision_model\.decoder\.layers)\.(\D.*)")
_MAMBA_TENSOR = re.compile(r"(.*\.mixer\.(in_proj|conv1d)\.(?:weight|bias))(?:\.(z|x|B|C|dt))?")
_VOCABULARY = ("language_model.backbone.embeddings.weight", "language_model.lm_head.weight")
# These change the answers or the order of rows, but not always a shape. Megatron's names, and transformers'.
_SHARED_SETTINGS = {
    "num_attention_heads": "num_attention_heads", "num_query_groups": "num_key_value_heads",
    "mamba_num_heads": "mamba_num_heads", "mamba_num_groups": "n_groups", "moe_router_topk": "num_experts_per_tok",
    "moe_router_topk_scaling_factor": "routed_scaling_factor", "layernorm_epsilon": "layer_norm_epsilon",
}  # fmt: skip
# transformers' model has no setting for these.
_FIXED_SETTINGS = {
    "moe_router_score_function": "sigmoid",
    "position_embedding_type": "none",
    "radio_disable_cpe": False,
}


def open_base(iteration: Iteration, config: Any) -> dict[str, StoredTensor]:
    """The tensors that the hub's checkpoint of these weights would hold."""
    layout = MegatronLayout(iteration, config)
    tensors = ((without_wrappers(key), tensor) for key, tensor in open_chunks(iteration).items())
    return layout.to_hub(named for named in tensors if not names.UNUSED.search(named[0]))


class MegatronLayout:
    """How one iteration stores a model. Making one refuses an iteration that belongs to another model."""

    def __init__(self, iteration: Iteration, config: Any) -> None:
        self._iteration, self._text, self._vision = iteration, config.text_config, config.vision_config
        self._require_same_model(config.image_token_id)

    def to_hub(self, tensors: Iterable[Named]) -> dict[str, StoredTensor]:
        """For weights, and for anything whose rows are theirs, such as LoRA's B."""
        hub: dict[str, StoredTensor] = {}
        sections: dict[tuple[str, str], dict[str | None, StoredTensor]] = {}
        for name, tensor in self._renamed(tensors).items():
            if mamba := _MAMBA_TENSOR.fullmatch(name):
                sections.setdefault((mamba[1], mamba[2]), {})[mamba[3]] = tensor
            else:
                hub.update(self._in_hub_order(name, tensor))
        return hub | {name: self._join_mamba(module, parts) for (name, module), parts in sections.items()}

    def inputs_to_hub(self, tensors: Iterable[Named]) -> dict[str, StoredTensor]:
        """For LoRA's A, which serves all of its weight's rows."""
        return {part: tensor for name, tensor in self._renamed(tensors).items() for part in _hub_parts(name)}

    def _renamed(self, tensors: Iterable[Named]) -> dict[str, StoredTensor]:
        renamed: dict[str, StoredTensor] = {}
        for key, tensor in (part for named in tensors for part in self._unstacked(*named)):
            if (first := renamed.setdefault(hub_name(key), tensor)) is not tensor:
                raise RefusedError(f"{self._iteration.folder} holds a weight twice: as {first.name} and {tensor.name}")
        return renamed

    def _unstacked(self, key: str, tensor: StoredTensor) -> Iterator[Named]:
        experts = ROUTED_EXPERTS.fullmatch(key)
        if experts and experts[3]:
            yield f"{experts[1]}.{experts[3]}.{experts[2]}", tensor
        elif stack := experts or _STACKED_BLOCKS.fullmatch(key):
            count = self._text.n_routed_experts if experts else self._vision.num_hidden_layers
            what = "experts" if experts else "layers"
            if tensor.shape[:1] != (count,):
                raise RefusedError(f"{tensor.name} has the shape {list(tensor.shape)}, but should stack {count} {what}")
            yield from ((f"{stack[1]}.{number}.{stack[2]}", part) for number, part in enumerate(tensor.unbind()))
        else:
            yield key, tensor

    def _in_hub_order(self, name: str, tensor: StoredTensor) -> Iterable[Named]:
        text, vision = self._text, self._vision
        if ".mixer.qkv_proj." in name:
            groups = text.num_key_value_heads
            heights = [text.num_attention_heads // groups * text.head_dim, text.head_dim, text.head_dim]
            return zip(_hub_parts(name), _deinterleave(tensor, heights, groups), strict=True)
        if name.startswith("vision_model.") and ".attn.qkv." in name:
            heads = vision.num_attention_heads
            return [(name, concatenate(_deinterleave(tensor, [vision.hidden_size // heads] * 3, heads)))]
        if name in _VOCABULARY and tensor.shape:
            return [(name, tensor[: text.vocab_size])]  # Megatron may pad it
        return [(name, tensor)]

    def _join_mamba(self, module: str, parts: Mapping[str | None, StoredTensor]) -> StoredTensor:
        text = self._text
        inner, state = text.mamba_num_heads * text.mamba_head_dim, text.n_groups * text.ssm_state_size
        heights = {"x": inner, "B": state, "C": state}
        if module == "in_proj":
            heights = {"z": inner, **heights, "dt": text.mamba_num_heads}
        some = next(iter(parts.values()))
        if parts.keys() == {None}:
            ranks = self._iteration.ranks_in_fused(heights.values())
            return concatenate(_deinterleave(some, [height // ranks for height in heights.values()], ranks))
        if parts.keys() != heights.keys():
            raise RefusedError(
                f"{some.name} belongs to a tensor with the sections {', '.join(heights)}, "
                f"but {self._iteration.folder} has {', '.join(section or 'the whole' for section in parts)}"
            )
        for section, height in heights.items():
            _require_rows(parts[section], height)
        return concatenate([parts[section] for section in heights])

    def _differences(self, image_token_id: int) -> Iterator[tuple[str, str]]:
        """Megatron's name for each setting that changes the answers, and what the model's config has instead."""
        saved, text = self._iteration.section("model"), self._text
        for theirs, ours in _SHARED_SETTINGS.items():
            if saved.get(theirs) not in (None, getattr(text, ours)):
                yield theirs, f"{ours} {getattr(text, ours)}"
        if saved.get("image_token_index") not in (None, image_token_id):
            yield "image_token_index", f"image_token_id {image_token_id}"
        if (saved.get("vocab_size") or 0) > text.vocab_size:  # a smaller one may be padded up to the config's
            yield "vocab_size", f"vocab_size {text.vocab_size}"
        if groups := saved.get("moe_router_num_groups"):
            chosen = saved.get("moe_router_group_topk")
            if _group_limit(groups, chosen) != _group_limit(text.n_group, text.topk_group):
                key = "moe_router_num_groups" if groups != text.n_group or not chosen else "moe_router_group_topk"
                yield key, f"n_group {text.n_group} and topk_group {text.topk_group}"

    def _require_same_model(self, image_token_id: int) -> None:
        path, saved = self._iteration.run_config_path, self._iteration.section("model")
        if difference := next(self._differences(image_token_id), None):
            key, ours = difference
            raise RefusedError(
                f"{path} has {key} {saved[key]}, but the model's config has {ours}: they describe different models. "
                "Give the config that it was trained with, through hf_model_path or the adapter's base"
            )
        for key, supported in _FIXED_SETTINGS.items():
            if saved.get(key) not in (None, supported):
                raise RefusedError(f"{path} has {key} {saved[key]}, but only a model trained with {supported} can run")
        if saved.get("layernorm_zero_centered_gamma"):
            raise RefusedError(f"{path} sets layernorm_zero_centered_gamma, and such norms can't be loaded")
        temporal_size = self._vision.video_patch_dim // self._vision.patch_dim
        if saved.get("temporal_patch_dim") not in (None, temporal_size):
            mend = (
                "give the base model that it was trained on as model_path"
                if self._iteration.is_adapter
                else f"set video_temporal_patch_size to {saved['temporal_patch_dim']} in hf_model_path's config.json"
            )
            found = f"{path} has temporal_patch_dim {saved['temporal_patch_dim']}"
            raise RefusedError(f"{found}, but the model has temporal size {temporal_size}; {mend}")


def _group_limit(groups: int, chosen: int | None) -> tuple[int, int] | None:
    """None if the router may pick from every group, since their number then changes nothing."""
    return (groups, chosen) if chosen and chosen < groups else None


def _hub_parts(name: str) -> list[str]:
    if ".mixer.qkv_proj." in name:
        return [name.replace(".qkv_proj.", f".{part}_proj.") for part in "qkv"]
    return [name]


def _deinterleave(tensor: StoredTensor, heights: Sequence[int], groups: int) -> list[StoredTensor]:
    """Each group has rows of every section in turn. Returns the sections."""
    period = sum(heights)
    _require_rows(tensor, groups * period)
    return [
        concatenate([tensor[start : start + height] for start in range(first, groups * period, period)])
        for first, height in zip(accumulate(heights, initial=0), heights, strict=False)
    ]


def _require_rows(tensor: StoredTensor, rows: int) -> None:
    if tensor.shape[:1] != (rows,):
        raise RefusedError(
            f"{tensor.name} has the shape {list(tensor.shape)}, but the model's config needs {rows} rows"
        )

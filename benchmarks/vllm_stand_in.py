"""stand_in.py's model in the form that vLLM reads, and the table of tile sizes for vLLM's experts."""

import json
import os
import shutil
import string
from pathlib import Path

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import TokenizersBackend
from vllm.model_executor.layers.fused_moe import fused_moe
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

CONFIG = json.loads((Path(__file__).parent / "omni-full-config.json").read_text())
LOAD_FORMAT = "even_routing"
SPECIAL_TOKENS = {
    0: "<unk>", 10: "<|im_start|>", 11: "<|im_end|>", 12: "<think>", 13: "</think>", 18: "<image>", 19: "<img>",
    20: "</img>", 27: "<so_embedding>", 28: "<so_start>", 29: "<so_end>", 30: "<video>",
}  # fmt: skip
_KIND = "NemotronH_Nano_Omni_Reasoning_V3"
# vLLM knows the model only by its remote code's config class.
_CONFIG_CLASS = f"""
from transformers import PretrainedConfig
from vllm.transformers_utils.configs.nemotron_h import NemotronHConfig

class Omni(PretrainedConfig):
    model_type = "{_KIND}"

    def __init__(self, llm_config=None, vision_config=None, sound_config=None, **rest):
        self.llm_config = NemotronHConfig(**(llm_config or {{}}))
        self.vision_config = PretrainedConfig(**(vision_config or {{}}))
        self.sound_config = PretrainedConfig(**(sound_config or {{}}))
        super().__init__(**rest)

    @property
    def text_config(self):
        return self.llm_config
"""


@register_model_loader(LOAD_FORMAT)
class EvenRouting(DummyModelLoader):
    """stand_in.py's random weights, with which routing spreads over all experts."""

    @torch.no_grad()
    def load_weights(self, model, model_config):
        for name, tensor in model.state_dict().items():
            if not tensor.is_floating_point():
                continue
            if name.endswith(("bias", "running_mean")):
                tensor.fill_(-4 if name.endswith("dt_bias") else 0)
            elif tensor.ndim <= 1:
                tensor.fill_(-2.7 if name.endswith(".A") else 1)
            elif "embed_tokens" in name:
                tensor.normal_()
            else:
                inputs = tensor[0].numel() if "conv" in name or "subsampling" in name else tensor.shape[-1]
                is_output = any(part in name for part in ("out_proj", "o_proj", "down_proj", "fc2", "w2_weight"))
                tensor.normal_(std=inputs**-0.5 * (0.05 if is_output else 1))
        for last in (model.mlp1[3], model.sound_encoder.projection.linear2):
            last.weight -= last.weight.mean(dim=1, keepdim=True)


def write_checkpoint(folder):
    """Everything but the weights."""
    folder.mkdir(parents=True, exist_ok=True)
    _tokenizer().save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(_published_config()))
    (folder / "configuration.py").write_text(_CONFIG_CLASS)
    return folder


def _tokenizer():
    """It knows only the frame labels and the template: questions are given as token ids."""
    symbols = ["Frame", " frame", " sampled", " at", " seconds", " and", "user", "assistant", *string.printable]
    numbers = range(len(symbols) + len(SPECIAL_TOKENS))
    vocabulary = {SPECIAL_TOKENS.get(number) or symbols.pop(0): number for number in numbers}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r" ?[A-Za-z]+|[\s\S]"), "isolated")
    tokenizer.decoder = decoders.Fuse()
    tokenizer.add_special_tokens(list(SPECIAL_TOKENS.values()))
    return TokenizersBackend(tokenizer_object=tokenizer, eos_token="<|im_end|>")


def _published_config():
    letters = {"linear_attention": "M", "moe": "E", "full_attention": "*"}
    pattern = "".join(letters[kind] for kind in CONFIG["text_config"]["layers_block_type"])
    text = {key: value for key, value in CONFIG["text_config"].items() if not key.endswith("layers_block_type")}
    text |= {"hybrid_override_pattern": pattern, "num_hidden_layers": len(pattern)}
    dropped = ("scale_input", "attention_bias", "max_position_embeddings", "model_type")
    sound = {key: value for key, value in CONFIG["audio_config"].items() if key not in dropped}
    radio = {"model": "vit_huge_patch16_224", "register_multiple": 10}
    return {
        "architectures": [_KIND],
        "model_type": _KIND,
        "auto_map": {"AutoConfig": "configuration.Omni"},
        "llm_config": text | {"architectures": ["NemotronHForCausalLM"]},
        "sound_config": sound | {"sampling_rate": 16000},
        "vision_config": {
            "patch_size": 16,
            "video_temporal_patch_size": 2,
            "separate_video_embedder": True,
            "video_target_num_patches": 1024,
            "video_maintain_aspect_ratio": True,
            "preferred_resolution": [768, 768],
            "args": radio | {"min_num_patches": 1024, "max_num_patches": 13312},
        },
        "patch_size": 16,
        "template": None,
        "ps_version": "v2",
        "image_tag_type": "internvl",
        "use_thumbnail": True,
        "vit_hidden_size": CONFIG["vision_hidden_size"],
        **{key: CONFIG[key] for key in ("force_image_size", "downsample_ratio", "projector_hidden_size", "dtype")},
        **{key: CONFIG["vision_config"][key] for key in ("norm_mean", "norm_std")},
    }


def use_tuned_experts(folder):
    """vLLM ships a table for this very shape on an H100, but none for an H200, which is the same chip."""
    experts, width = (CONFIG["text_config"][key] for key in ("n_routed_experts", "moe_intermediate_size"))
    shipped, name = Path(fused_moe.__file__).parent / "configs", fused_moe.get_config_file_name(experts, width, None)
    if not (shipped / name).exists() and ("H100" in name or "H200" in name):
        shutil.copyfile(shipped / f"E={experts},N={width},device_name=NVIDIA_H100_80GB_HBM3.json", folder / name)
        os.environ["VLLM_TUNED_CONFIG_FOLDER"] = str(folder)

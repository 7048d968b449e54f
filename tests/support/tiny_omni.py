"""A tiny Nemotron Omni with seeded weights, saved by transformers itself, and its stock forward pass as the oracle."""

import json
import shutil

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers.models import nemotron_h_omni as omni
from transformers.video_utils import VideoMetadata

SPECIAL_TOKENS = [
    "<|im_end|>",
    "<|im_start|>",
    "<image>",
    "<img>",
    "</img>",
    "<so_embedding>",
    "<so_start>",
    "<so_end>",
]
CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content | trim }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking %}<think>\n{% else %}<think></think>{% endif %}{% endif %}"
)
PATCHES = 16


def byte_tokenizer(special_tokens, **roles):
    """Byte-level BPE, as real models have. Its few merges let a question's start join the newline before it."""
    merges = [("Ċ", "Ċ"), ("Ċ", "W"), ("e", "d"), ("Ġ", "s"), ("a", "m")]
    symbols = [*special_tokens, *sorted(pre_tokenizers.ByteLevel.alphabet()), *("".join(pair) for pair in merges)]
    tokenizer = Tokenizer(models.BPE({symbol: number for number, symbol in enumerate(symbols)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(special_tokens)
    tokenizer.add_tokens([AddedToken(token, special=False) for token in ("<think>", "</think>")])
    return transformers.TokenizersBackend(tokenizer_object=tokenizer, eos_token=special_tokens[0], **roles)


def make_processor(patches=PATCHES):
    return omni.NemotronH_Omni_Reasoning_V3Processor(
        image_processor=omni.NemotronH_Omni_Reasoning_V3ImageProcessor(),
        video_processor=omni.NemotronH_Omni_Reasoning_V3VideoProcessor(
            norm_mean=[0.48, 0.46, 0.41], norm_std=[0.27, 0.26, 0.28], video_target_num_patches=patches
        ),
        tokenizer=byte_tokenizer(SPECIAL_TOKENS),
        feature_extractor=transformers.ParakeetFeatureExtractor(feature_size=128),
        chat_template=CHAT_TEMPLATE,
    )


def make_config(**text_changes):
    text = {
        "vocab_size": 272,
        "hidden_size": 32,
        "hybrid_override_pattern": "ME*M-E*",
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "head_dim": 8,
        "intermediate_size": 24,
        "ssm_state_size": 4,
        "mamba_num_heads": 8,
        "mamba_head_dim": 6,
        "n_groups": 4,
        "n_routed_experts": 6,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 24,
        "moe_shared_expert_intermediate_size": 40,
        "routed_scaling_factor": 2.5,
        "max_position_embeddings": 4096,
        "eos_token_id": 0,
        "chunk_size": 32,
    }
    vision = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4, "max_img_size": 128}
    audio = {
        "hidden_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 32,
        "num_mel_bins": 128,
        "subsampling_conv_channels": 4,
        "convolution_bias": False,
        "projection_hidden_size": 20,
        "projection_bias": False,
    }
    return omni.NemotronH_Omni_Reasoning_V3_Config(
        text_config=text | text_changes,
        vision_config=vision | {"video_temporal_patch_size": 2},
        audio_config=audio,
        vision_hidden_size=16,
        projector_hidden_size=28,
        image_token_id=SPECIAL_TOKENS.index("<image>"),
        audio_token_id=SPECIAL_TOKENS.index("<so_embedding>"),
    )


@torch.no_grad()
def randomise(model, seed=0):
    """No weight is an identity, and the recurrent state decays slowly, so that a wrong state shows in the logits."""
    generator = torch.Generator(next(model.parameters()).device).manual_seed(seed)
    for name, tensor in model.state_dict().items():
        if tensor is None or not tensor.is_floating_point() or "lambda1" in name:
            continue
        noise = torch.randn(tensor.shape, generator=generator, device=tensor.device)
        if "running_var" in name or name.endswith(".D") or (tensor.ndim == 1 and "norm" in name and "weight" in name):
            value = 1 + 0.2 * noise.clamp(-2, 2)
        elif name.endswith("A_log"):
            value = 1.5 * noise - 4
        elif tensor.ndim == 1:
            value = 0.2 * noise
        elif name.endswith("embeddings.weight"):
            value = noise
        else:
            value = noise * (tensor[0].numel() if "conv" in name or "subsampling" in name else tensor.shape[-1]) ** -0.5
        tensor.copy_(value.bfloat16())
    return model


def make_model(seed=0, **text_changes):
    model = randomise(omni.NemotronH_Omni_Reasoning_V3(make_config(**text_changes)).eval(), seed)
    with torch.no_grad():  # a trained model never writes a media placeholder, and a stock pass can't read one back
        model.language_model.lm_head.weight[2 : len(SPECIAL_TOKENS)] = 0
    model.generation_config.eos_token_id = 0
    return model


def save_native(folder, model=None):
    (model or make_model()).save_pretrained(folder)
    make_processor().save_pretrained(folder)
    return folder


def save_published(folder, native):
    """The same weights as the hub has them: legacy keys, remote code that is absent, shards, and one processor file."""
    shutil.copytree(native, folder, ignore=shutil.ignore_patterns("*.safetensors", "processor_config.json"))
    config = json.loads((native / "config.json").read_text())
    renamed = {
        "text_config": "llm_config",
        "audio_config": "sound_config",
        "vision_hidden_size": "vit_hidden_size",
        "image_token_id": "img_context_token_id",
        "audio_token_id": "sound_context_token_id",
    }
    config = {renamed.get(key, key): value for key, value in config.items()}
    config["sound_config"]["model_type"] = "parakeet"
    config |= {
        "model_type": "NemotronH_Nano_Omni_Reasoning_V3",
        "auto_map": {"AutoConfig": "configuration.Config", "AutoModel": "modeling.Model"},
        "video_pruning_rate": 0.7,
    }
    (folder / "config.json").write_text(json.dumps(config))
    video = make_processor().video_processor
    keys = ("norm_mean", "norm_std", "patch_size", "video_target_num_patches")
    (folder / "preprocessor_config.json").write_text(json.dumps({key: getattr(video, key) for key in keys}))

    tensors = load_file(native / "model.safetensors")
    tensors = {name: tensor for name, tensor in tensors.items() if "lambda1" not in name and "summary_idxs" not in name}
    tensors["vision_model.radio_model.input_conditioner.norm_mean"] = torch.zeros(3, 1, 1)
    tensors["sound_encoder.encoder.feature_extractor.featurizer.window"] = torch.zeros(400)
    files = {name: f"model-0000{1 + number % 2}-of-00002.safetensors" for number, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in tensors if files[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    return folder


def stock_inputs(processor, clip, question, media="<video>\n<so_embedding>\n", before=(), thinking=False):
    """What the stock processor makes of a question about a decoded clip."""
    options = {}
    if clip is None:
        media = ""
    else:
        metadata = VideoMetadata(total_num_frames=len(clip.frames), fps=clip.fps, frames_indices=clip.frame_indices)
        options = {"videos": [clip.frames], "video_metadata": [metadata], "audio": clip.sound}
        media = "<video>" if clip.sound is None else media
    messages = [*before, {"role": "user", "content": media + question}]
    text = processor.apply_chat_template(messages, add_generation_prompt=True, enable_thinking=thinking)
    return dict(processor(text=text, **options, return_tensors="pt"))


@torch.no_grad()
def stock_logits(model, inputs, generated):
    """The logits at each generated step, from one full forward pass with no cache."""
    inputs = {name: value.to(model.device) for name, value in inputs.items() if name != "attention_mask"}
    answer = torch.tensor([generated[:-1]], dtype=torch.int64, device=model.device)
    tokens = torch.cat([inputs.pop("input_ids"), answer], dim=1)
    return model(input_ids=tokens, use_cache=False, logits_to_keep=len(generated), **inputs).logits[0].float().cpu()

"""The full-size model with random weights, and a tokenizer that gives about the real one's token counts."""

import gc
import itertools
import json
import string
import time
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from safetensors.torch import save_file
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import TokenizersBackend

from avlm.engine.devices import inference, upload_integers
from avlm.engine.kernels.arguments import FP8, FP8_MAX
from avlm.engine.sampler import Sampler
from avlm.families.omni.blueprint import Blueprint
from avlm.families.omni.model import empty_model
from avlm.families.omni.names import hub_name
from avlm.families.omni.prompts import OmniPrompter
from avlm.families.omni.quantised_layers import module_of
from avlm.families.omni.resident import Resident
from avlm.families.omni.setup import build_config
from avlm.families.omni.variant import plan_variant
from avlm.families.omni.weights import BaseWeights

CONFIG = json.loads((Path(__file__).parent / "omni-full-config.json").read_text())
TOY_CONFIG = CONFIG | {
    "text_config": CONFIG["text_config"]
    | {
        "hidden_size": 16,
        "num_attention_heads": 2,
        "head_dim": 8,
        "layers_block_type": ["linear_attention", "moe", "full_attention"],
    }
    | {"mamba_num_heads": 8, "mamba_head_dim": 4, "ssm_state_size": 4, "chunk_size": 16}
    | {"n_routed_experts": 8, "moe_intermediate_size": 8, "moe_shared_expert_intermediate_size": 8},
    "vision_config": CONFIG["vision_config"] | {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1},
    "audio_config": CONFIG["audio_config"]
    | {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "subsampling_conv_channels": 4},
    "vision_hidden_size": 16,
    "projector_hidden_size": 16,
}
CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content | trim }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n{% if enable_thinking %}<think>\n{% else %}<think></think>{% endif %}"
)
SPECIAL_IDS = {
    "<unk>": 0, "<|im_start|>": 10, "<|im_end|>": 11, "<think>": 12, "</think>": 13, "<image>": 18, "<img>": 19,
    "</img>": 20, "<so_embedding>": 27, "<so_start>": 28, "<so_end>": 29,
}  # fmt: skip
WORDS = ["".join(letters) for letters in itertools.product(string.ascii_lowercase, repeat=4)][:131072]


def word_tokenizer(vocabulary, special_tokens, **options):
    """A word is one token, and so is any other character."""
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r" ?[A-Za-z]+|[\s\S]"), "isolated")
    tokenizer.decoder = decoders.Fuse()
    tokenizer.add_special_tokens(special_tokens)
    return TokenizersBackend(tokenizer_object=tokenizer, **options)


def write_checkpoint(folder, config=CONFIG, patches=1024, temporal_size=2, layers=None):
    """Everything but the weights."""
    folder.mkdir(parents=True, exist_ok=True)
    text = config["text_config"] | {"layers_block_type": config["text_config"]["layers_block_type"][:layers]}
    (folder / "config.json").write_text(
        json.dumps(config | {"text_config": text, "video_temporal_patch_size": temporal_size})
    )
    (folder / "preprocessor_config.json").write_text(json.dumps({"video_target_num_patches": patches}))
    save_file({}, folder / "model.safetensors")  # they are made on the device

    labels = ["Frame", " frame", " sampled", " at", " seconds", " and", "user", "assistant", " ("]
    symbols = itertools.chain(labels, string.printable, (f" {word}" for word in WORDS))
    by_id = {number: token for token, number in SPECIAL_IDS.items()}
    vocabulary = {by_id.get(number) or next(symbols): number for number in range(text["vocab_size"])}
    tokenizer = word_tokenizer(vocabulary, list(SPECIAL_IDS), eos_token="<|im_end|>", chat_template=CHAT_TEMPLATE)
    tokenizer.save_pretrained(folder)
    return folder


def write_adapter(folder, checkpoint, seed, rank=64, alpha=128):
    """For a folder of `write_checkpoint`. As the playbooks' does, it adapts the linear layers of the language model."""
    backbone = empty_model(build_config(checkpoint), 2, torch.bfloat16).language_model.model
    random, tensors = torch.Generator().manual_seed(seed), {}
    for name, module in backbone.named_modules(prefix="language_model.model"):
        if isinstance(module, torch.nn.Linear):
            for part, shape in {"A": (rank, module.in_features), "B": (module.out_features, rank)}.items():
                factor = torch.empty(shape, dtype=torch.bfloat16).uniform_(-0.005, 0.005, generator=random)
                tensors[f"base_model.model.{hub_name(name)}.lora_{part}.weight"] = factor
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    targets = sorted({name.split(".")[-3] for name in tensors})
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": alpha, "target_modules": targets}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def fill_normally(name, tensors, deviation):
    """A quantised matrix gets scales that leave its inputs, of about unit variance, some room."""
    tensor, prefix = tensors[name], name.removesuffix("weight") if name.endswith("weight") else f"{name}_"
    if tensor.dtype == FP8:
        tensor.copy_(torch.empty_like(tensor, dtype=torch.bfloat16).normal_(std=64))
        tensors[f"{prefix}weight_scale"].fill_(deviation / 64)
        tensors[f"{prefix}input_scale"].fill_(32 / FP8_MAX)
    elif tensor.dtype == torch.uint8:
        tensor.random_()  # the codes' deviation is 2.9, and a row has two for each byte
        tensors[f"{prefix}weight_scale"].fill_(1)
        tensors[f"{prefix}weight_scale_2"].fill_(deviation / 2.9 / 2**0.5)
    else:
        tensor.normal_(std=deviation)


@torch.no_grad()
def randomise(model):
    """With embeddings of unit variance and layers that add little to them, routing spreads over all experts."""
    torch.manual_seed(0)
    tensors = model.state_dict()
    for name, tensor in tensors.items():
        if name.endswith(("lambda1", "_scale", "_scale_2")) or tensor.dtype == torch.int64:
            continue
        if name.endswith(("bias", "running_mean")):
            tensor.fill_(-4 if name.endswith("dt_bias") else 0)
        elif tensor.ndim == 1:
            tensor.fill_(1)
        elif name.endswith("embeddings.weight"):
            tensor.normal_()
        else:
            inputs = tensor[0].numel() if "conv" in name or "subsampling" in name else tensor.shape[-1]
            is_output = any(part in name for part in ("out_proj", "o_proj", "down_proj", "fc2"))
            fill_normally(name, tensors, inputs**-0.5 * (0.05 if is_output else 1))
    # Squared ReLU has a mean, which would make all media tokens alike and send them to the same experts.
    for projector in (model.multi_modal_projector, model.embed_audio):
        projector.linear_2.weight -= projector.linear_2.weight.mean(dim=1, keepdim=True)
    model.language_model.lm_head.weight[: max(SPECIAL_IDS.values()) + 1] = 0


class ScatteringSampler(Sampler):
    """Feeds each row a random token. Random weights would write the same text in all rows, and so use few experts."""

    def pick(self, logits, slots):
        picked = super().pick(logits, slots)
        places = upload_integers(slots, logits.device)  # indexing by a list would wait for the GPU
        self.last_token[places] = torch.randint_like(picked, max(SPECIAL_IDS.values()) + 1, logits.shape[1])
        return picked


def experts_hit(model, rows):
    """The mean number of experts that a layer uses in one step of so many rows, fed as by ScatteringSampler."""
    hits = []
    routers = [block.mixer.gate for block in model.language_model.model.layers if block.block_type == "moe"]

    def count(router, arguments, output):
        hits.append(len(output[2].view(rows, -1, router.top_k)[:, -1].unique()))

    hooks = [router.register_forward_hook(count) for router in routers]
    with inference():
        tokens = torch.randint(model.config.text_config.vocab_size, (rows, 8), device=model.device)
        model.language_model.model(input_ids=tokens, use_cache=False)
    for hook in hooks:
        hook.remove()
    return sum(hits) / len(hits)


class ForcedLengths(OmniPrompter):
    """Ends each answer at the length in its row. The engine learns of that as late as of a real end of turn."""

    def for_clips(self, *clips):
        prompts: Any = super().for_clips(*clips)
        build = prompts.prompt

        def prompt(row):
            built = build(row)
            length = row.fields["metadata"]["answer_tokens"]
            return built._replace(
                request=replace(built.request, is_complete=lambda generated: len(generated) >= length)
            )

        prompts.prompt = prompt
        return prompts


class _Unstored(Blueprint):
    """With no stored values, a change of adapter starts from those that the model was made with."""

    def __init__(self, dtype, weights):
        super().__init__(dtype)
        self._weights = weights

    def base(self, sources, run):
        """Quantised as the releases are."""
        modules = set() if self._weights == "bf16" else set(filter(None, map(module_of, run.weights.targets)))
        formats: dict = dict.fromkeys(modules, "fp8")
        if self._weights == "nvfp4":
            formats = {name: "fp8" for name in modules if not name.endswith((".q_proj", ".k_proj", ".v_proj"))}
            formats |= {name: "nvfp4" for name in modules if name.endswith(".experts")}
        return BaseWeights({}, {}, formats=formats)


class _RandomResident(Resident):
    prompter_class = ForcedLengths
    engine: Any = None

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.seconds_to_apply = []

    def loaded_as(self, run):
        loaded = super().loaded_as(run)

        def start_engine():
            with mock.patch("avlm.engine.packed.runner.Sampler", ScatteringSampler):
                self.engine = self.engine or loaded.start_engine()
            return self.engine

        def apply():
            started = _once_the_gpu_is_idle()
            loaded.apply()
            self.seconds_to_apply.append(_once_the_gpu_is_idle() - started)

        return replace(loaded, start_engine=start_engine, apply=apply)


def _once_the_gpu_is_idle():
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.monotonic()


class RandomWeights:
    """A loader for the driver. It makes the weights once, and keeps the engine from one job to the next."""

    def __init__(self, weights="bf16"):
        self.weights = weights
        self._blueprint: Any = None
        self._resident: Any = None
        self.processor: Any = None

    @property
    def model(self):
        return self._resident.model

    @property
    def engine(self):
        return self._resident.engine

    @property
    def seconds_to_apply(self):
        """Each time that the model was made a run's."""
        return self._resident.seconds_to_apply

    def __call__(self, spec, sources, placement):
        self._blueprint = self._blueprint or _Unstored(placement.dtype, self.weights)
        run = plan_variant(self._blueprint, spec, sources)
        if self._resident is None:
            self._resident = _RandomResident(self._blueprint, run, placement)
            randomise(self.model)
        self.processor = run.description.processor
        loaded = self._resident.loaded_as(run)
        loaded.apply()
        return loaded

    def drop_engine(self):
        self._resident.engine = None
        gc.collect()
        torch.cuda.empty_cache()

"""Qwen2.5-VL and Qwen3-VL with random weights, and a tokenizer in which a word is one token."""

import itertools
import string
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from stand_in import WORDS, word_tokenizer

from avlm.families.qwen_vl.prompts import QwenPrompter
from avlm.families.stock.loader import assemble
from tests.support.tiny_vlms import QWEN_IDS, QWEN_SPECIAL, QWEN_TEMPLATE

_TEXT_KEYS = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
_VISION_KEYS = "depth hidden_size intermediate_size num_heads"
_SMALLER = {
    "small": ((32768, 512, 1536, 6, 4, 1), (4, 128, 384, 2)),
    "toy": ((512, 128, 32, 2, 1, 1), (4, 16, 16, 2)),
}
DIMENSIONS = {  # of the language model and of the tower. All heads of the former are 128 wide
    "qwen2_5_vl": {"full": ((152064, 3584, 18944, 28, 28, 4), (32, 1280, 3420, 16)), **_SMALLER},
    "qwen3_vl": {"full": ((151936, 4096, 12288, 36, 32, 8), (27, 1152, 4304, 16)), **_SMALLER},
}
KINDS = tuple(DIMENSIONS)


def write_checkpoint(folder, kind, size):
    """Everything but the weights, which are made on the device."""
    text: dict[str, Any] = dict(zip(_TEXT_KEYS.split(), DIMENSIONS[kind][size][0], strict=True))
    vision: dict[str, Any] = dict(zip(_VISION_KEYS.split(), DIMENSIONS[kind][size][1], strict=True))
    tokenizer, depth = _tokenizer(text["vocab_size"]), vision["depth"]
    if kind == "qwen2_5_vl":
        text["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]}
        vision |= {"fullatt_block_indexes": list(range(depth - 1, 0, -8)), "tokens_per_second": 2}
        parts = transformers.Qwen2VLImageProcessor(), tokenizer, transformers.Qwen2VLVideoProcessor()
        processor = transformers.Qwen2_5_VLProcessor(*parts, chat_template=QWEN_TEMPLATE)
    else:
        text["rope_parameters"] = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [24, 20, 20]}
        vision["deepstack_visual_indexes"] = [8, 16, 24] if size == "full" else [1, 2]
        parts = transformers.Qwen2VLImageProcessor(patch_size=16), tokenizer, transformers.Qwen3VLVideoProcessor()
        processor = transformers.Qwen3VLProcessor(*parts, chat_template=QWEN_TEMPLATE)
    text |= {"bos_token_id": 1, "eos_token_id": 0, "max_position_embeddings": 128_000}
    vision["out_hidden_size"] = text["hidden_size"]
    settings = {"text_config": text, "vision_config": vision, "tie_word_embeddings": False, **QWEN_IDS}
    transformers.AutoConfig.for_model(kind, **settings).save_pretrained(folder)
    processor.save_pretrained(folder)
    save_file({}, folder / "model.safetensors")
    return folder


def _tokenizer(size):
    labels = [*QWEN_SPECIAL, "<unk>", " seconds", "user", "assistant", *string.printable]
    symbols = itertools.islice(itertools.chain(labels, (f" {word}" for word in WORDS)), size)
    vocabulary = {symbol: number for number, symbol in enumerate(symbols)}
    return word_tokenizer(vocabulary, QWEN_SPECIAL, eos_token=QWEN_SPECIAL[0])


class RandomWeights:
    """A loader that makes one model, and keeps it for later runs."""

    model: Any = None

    def __call__(self, spec, sources, placement):
        if self.model is None:
            config = transformers.AutoConfig.from_pretrained(sources.config_folder)
            torch.manual_seed(0)
            with placement.device:
                self.model = transformers.AutoModelForImageTextToText.from_config(config, dtype=placement.dtype).eval()
            self.model.lm_head.weight.data[: len(QWEN_SPECIAL)] = 0  # so that no answer ends early
            self.processor = transformers.AutoProcessor.from_pretrained(sources.processor_folder)
        return assemble(spec, sources, placement, self.model, self.processor, QwenPrompter)

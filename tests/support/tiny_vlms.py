"""Tiny transformers video models: SmolVLM, which counts its tokens, and the Qwen-VLs, which place them in 3-D."""

import transformers

from tests.support.tiny_omni import byte_tokenizer, randomise

_TEXT = {
    "vocab_size": 272, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2,
    "num_key_value_heads": 1, "bos_token_id": 1, "eos_token_id": 0, "pad_token_id": 0,
}  # fmt: skip
_TEMPLATE = (
    "{%% for m in messages %%}<|im_start|>{{ m.role }}\n{%% for part in m.content %%}"
    "{{ part.text if part.type == 'text' else '%s' %% part.type }}{%% endfor %%}<|im_end|>{%% endfor %%}assistant:"
)
QWEN_TEMPLATE = _TEMPLATE % "<|vision_start|><|%s_pad|><|vision_end|>"
QWEN_SPECIAL = ["<|im_end|>", "<|im_start|>", "<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
QWEN_IDS = {"image_token_id": 2, "video_token_id": 3, "vision_start_token_id": 4, "vision_end_token_id": 5}
_QWEN_VISION = {"depth": 2, "hidden_size": 16, "intermediate_size": 24, "out_hidden_size": 32}


def _finish(model, special_tokens):
    randomise(model.eval()).lm_head.weight.data[1:special_tokens] = 0
    return model


def make_smolvlm():
    special = ["<end_of_utterance>", "<|im_start|>", "<image>", "<fake_token_around_image>", "<global-img>"]
    vision = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.SmolVLMConfig(
        text_config=_TEXT | {"model_type": "llama"},
        vision_config=vision | {"image_size": 32, "patch_size": 8},
        image_token_id=2,
        pad_token_id=0,
        tie_word_embeddings=False,
    )
    sizes = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 32}}
    processor = transformers.SmolVLMProcessor(
        transformers.SmolVLMImageProcessor(**sizes),
        byte_tokenizer(special),
        transformers.SmolVLMVideoProcessor(**sizes),
        image_seq_len=4,
        chat_template=_TEMPLATE % "<%s>",
    )
    return _finish(transformers.SmolVLMForConditionalGeneration(config), len(special)), processor


def _make_qwen(name, vision, processor, text=None):
    rope = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [2, 3, 3]}
    config = transformers.AutoConfig.for_model(
        name,
        text_config=_TEXT | {"rope_parameters": rope} | (text or {}),
        vision_config=vision | {"num_heads": 2},
        tie_word_embeddings=False,
        **QWEN_IDS,
    )
    return _finish(transformers.AutoModelForImageTextToText.from_config(config), len(QWEN_SPECIAL)), processor


def _qwen2_processor(processor_class):
    return processor_class(
        transformers.Qwen2VLImageProcessor(),
        byte_tokenizer(QWEN_SPECIAL),
        transformers.Qwen2VLVideoProcessor(size={"shortest_edge": 784, "longest_edge": 4 * 3136}),
        chat_template=QWEN_TEMPLATE,
    )


def make_qwen2_vl():
    vision = {"depth": 1, "embed_dim": 16, "hidden_size": 32, "mlp_ratio": 2}
    return _make_qwen("qwen2_vl", vision, _qwen2_processor(transformers.Qwen2VLProcessor))


def make_qwen2_5_vl():
    vision = _QWEN_VISION | {"window_size": 56, "fullatt_block_indexes": [1], "tokens_per_second": 2}
    return _make_qwen("qwen2_5_vl", vision, _qwen2_processor(transformers.Qwen2_5_VLProcessor))


def make_qwen3_vl(name="qwen3_vl", **text):
    processor = transformers.Qwen3VLProcessor(
        transformers.Qwen2VLImageProcessor(patch_size=16),
        byte_tokenizer(QWEN_SPECIAL),
        transformers.Qwen3VLVideoProcessor(size={"shortest_edge": 4096, "longest_edge": 1 << 18}),
        chat_template=QWEN_TEMPLATE,
    )
    vision = _QWEN_VISION | {"num_position_embeddings": 16, "deepstack_visual_indexes": [0, 1]}
    return _make_qwen(name, vision, processor, text | {"head_dim": 16})


def make_qwen3_vl_moe():
    return make_qwen3_vl("qwen3_vl_moe", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16)


def save(folder, model, processor):
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def stock_inputs(processor, clip, question):
    content = [{"type": "video", "video": clip.frames}, {"type": "text", "text": question}]
    metadata = {"total_num_frames": clip.frame_indices[-1] + 1, "fps": clip.fps, "frames_indices": clip.frame_indices}
    return processor.apply_chat_template(
        [{"role": "user", "content": content}],
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
        processor_kwargs={"do_sample_frames": False, "video_metadata": [metadata]},
    )

"""Tiny transformers video models: SmolVLM, whose cache can be forked, and Qwen2-VL, whose positions forbid it."""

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


def make_qwen2_vl():
    special = ["<|im_end|>", "<|im_start|>", "<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
    rope = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [2, 3, 3]}
    config = transformers.Qwen2VLConfig(
        text_config=_TEXT | {"rope_parameters": rope},
        vision_config={"depth": 1, "embed_dim": 16, "hidden_size": 32, "num_heads": 2, "mlp_ratio": 2},
        image_token_id=2,
        video_token_id=3,
        vision_start_token_id=4,
        vision_end_token_id=5,
        tie_word_embeddings=False,
    )
    processor = transformers.Qwen2VLProcessor(
        transformers.Qwen2VLImageProcessor(),
        byte_tokenizer(special),
        transformers.Qwen2VLVideoProcessor(size={"shortest_edge": 784, "longest_edge": 4 * 3136}),
        chat_template=_TEMPLATE % "<|vision_start|><|%s_pad|><|vision_end|>",
    )
    return _finish(transformers.Qwen2VLForConditionalGeneration(config), len(special)), processor


def save(folder, model, processor):
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def stock_inputs(processor, clip, question):
    content = [{"type": "video", "video": clip.frames}, {"type": "text", "text": question}]
    metadata = {"total_num_frames": len(clip.frames), "fps": clip.fps, "frames_indices": clip.frame_indices}
    return processor.apply_chat_template(
        [{"role": "user", "content": content}],
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
        processor_kwargs={"do_sample_frames": False, "video_metadata": [metadata]},
    )

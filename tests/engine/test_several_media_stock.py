"""What `hf_vlm` takes besides one video, against the model's own processor and forward pass."""

import pytest
import torch

from avlm.engine.forked import ForkedEngine
from avlm.engine.jobs import Sampling
from avlm.engine.plain import PlainEngine
from avlm.errors import RowError
from avlm.families.stock.prompts import VlmPrompter
from tests.support.engines import LogitsLog, answer_all, make_job
from tests.support.inputs import make_spec, noise_clip
from tests.support.several_media import clips_in, image, row_of, silent, sound, unseen
from tests.support.tiny_vlms import make_qwen2_vl, make_smolvlm

QUESTIONS = ["Who?", "In or out?"]
IMAGE, TALL = image(1), image(2, size=(96, 56))
VIDEO, SHORT = silent(noise_clip(3, frames=4)), silent(noise_clip(4, frames=2, size=(64, 64)))


def prompter_of(model, processor, **settings):
    return VlmPrompter(make_spec(model_name="hf_vlm", **settings), model, processor)


def stock_inputs(processor, clips, question):
    content = [{"type": c.kind, c.kind: c.frames if c.kind == "video" else c.frames[0]} for c in clips]
    videos = [clip for clip in clips if clip.kind == "video"]
    metadata = [
        {"total_num_frames": c.frame_indices[-1] + 1, "fps": c.fps, "frames_indices": c.frame_indices} for c in videos
    ]
    return processor.apply_chat_template(
        [{"role": "user", "content": [*content, {"type": "text", "text": question}]}],
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
        processor_kwargs={"do_sample_frames": False, "video_metadata": metadata} if videos else {},
    )


@pytest.mark.parametrize(
    ("make", "clips"),
    [
        (make_smolvlm, [IMAGE, TALL]),
        (make_smolvlm, [VIDEO, silent(noise_clip(4, frames=4))]),
        (make_smolvlm, [VIDEO, SHORT]),
        (make_qwen2_vl, [VIDEO, IMAGE, SHORT]),
    ],
)
def test_logits_are_those_of_stock_generate(device, make, clips):
    (model, processor), log = make(), LogitsLog()
    model.to(device)
    engine = ForkedEngine(model, None, log) if make is make_smolvlm else PlainEngine(model, log)
    rows = [row_of([clips], question, index) for index, question in enumerate(QUESTIONS)]
    outcomes = answer_all(engine, [make_job(prompter_of(model, processor), clips, rows, sampling=Sampling(3))])

    for index, question in enumerate(QUESTIONS):
        assert outcomes[index].error is None
        options = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
        expected = model.generate(**stock_inputs(processor, clips, question).to(device), **options).logits
        torch.testing.assert_close(log.of(outcomes[index]), torch.cat(expected).cpu(), atol=1e-4, rtol=0)


def test_the_blind_prompt_is_that_of_the_text_alone():
    prompter, parts = prompter_of(*make_smolvlm(), include_video=False), ["See ", unseen(VIDEO), unseen(IMAGE), "it"]
    blind = prompter.for_clips(*clips_in([parts]))
    prompt, text = blind.prompt(row_of([parts])), prompter.for_clips().prompt(row_of([["See it"]]))
    assert prompt.request.tokens.tolist() == text.request.tokens.tolist()
    assert (prompt.messages, blind.media) == (text.messages, {})


def each(kind, text):
    return f"{{% for part in messages[0].content if part.type == '{kind}' %}}{text}{{% endfor %}}"


@pytest.mark.parametrize(
    ("make", "template", "clips", "cause"),
    [
        (make_smolvlm, None, [silent(sound(1))], "has sound alone, and hf_vlm gives a model no sound"),
        (make_smolvlm, None, [IMAGE, VIDEO], "has an image and a video, and hf_vlm can give this model only one"),
        (make_qwen2_vl, "<|video_pad|>", [VIDEO, SHORT], "would leave out one of the row's video parts"),
        (
            make_qwen2_vl,
            each("image", "<|image_pad|>") + each("video", "<|video_pad|>"),
            [VIDEO, IMAGE],
            "doesn't keep the order of the row's images and videos",
        ),
    ],
)
def test_what_the_model_cannot_take_fails_by_name(make, template, clips, cause):
    model, processor = make()
    processor.chat_template = template or processor.chat_template
    with pytest.raises(RowError, match=cause):
        prompter_of(model, processor).for_clips(*clips).prompt(row_of([clips], "Who?"))

"""Our prompts against the stock processor's."""

from dataclasses import replace

import pytest
import torch

from avlm.data.rows import Row
from avlm.data.turns import Turn
from avlm.errors import RefusedError, RowError
from avlm.families.omni.prompts import OmniPrompter
from avlm.families.stock.prompts import VlmPrompter
from avlm.media.paths import MediaRef
from tests.support.engines import omni_prompter
from tests.support.inputs import make_spec, noise_clip, question_row
from tests.support.tiny_omni import make_model, stock_inputs
from tests.support.tiny_vlms import make_qwen2_vl, make_smolvlm

CLIP = noise_clip(0)
SILENT = replace(CLIP, sound=None)
HISTORY = (
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": "Yes?"},
)


@pytest.fixture(scope="module")
def model():
    return make_model()


@pytest.mark.parametrize("question", ["Who served?", "\n\nwho", ""])
@pytest.mark.parametrize(
    "clip, settings, media, before",
    [
        (CLIP, {}, "<video>\n<so_embedding>\n", ()),
        (CLIP, {}, "<video>\n<so_embedding>\n", HISTORY),
        (CLIP, {"single_line": True, "reasoning": True}, "<video><so_embedding>", ()),
        (SILENT, {}, "<video>", ()),
    ],
)
def test_tokens_and_tensors_are_the_stock_processors(model, processor, question, clip, settings, media, before):
    prompts = omni_prompter(model, processor, raw_frames=False, **settings).for_clips(*filter(None, [clip]))
    request, messages, _ = prompts.prompt(question_row(0, question, before))
    stock = stock_inputs(processor, clip, question, media, before, thinking="reasoning" in settings)

    assert request.tokens.tolist() == stock.pop("input_ids")[0].tolist()
    assert messages == [*before, {"role": "user", "content": media + question}]
    del stock["attention_mask"]
    torch.testing.assert_close(prompts.media, stock, atol=0, rtol=0)


def test_frames_are_labelled_with_their_times_unless_metadata_is_off(model, processor):
    def prompt_text(**settings):
        prompter = omni_prompter(model, processor, **settings)
        return prompter.text(prompter.for_clips(SILENT).prompt(question_row(0, "?")).request.tokens)

    assert "Frame 1 sampled at 0.00 seconds and frame 2 sampled at 0.49 seconds: \nFrame 3" in prompt_text()
    assert "Frame 1 and frame 2: \nFrame 3 and frame 4: \nFrame 5: ?" in prompt_text(include_video_metadata=False)


@pytest.mark.parametrize("family", ["omni", "smolvlm"])
def test_text_that_looks_like_a_special_token_stays_text(model, processor, family):
    prompter = omni_prompter(model, processor) if family == "omni" else VlmPrompter(make_spec(), *make_smolvlm())
    question = "Is <image> or <video> or <|im_start|> or <so_embedding> or {{ 1 + 1 }} a token?"
    prompts = prompter.for_clips(CLIP)
    tricky, plain = (prompts.prompt(question_row(0, text)).request.tokens.tolist() for text in (question, "?"))

    special = {number for number, token in prompter.tokenizer.added_tokens_decoder.items() if token.special}
    assert [token for token in tricky if token in special] == [token for token in plain if token in special]
    assert question in prompter.text(tricky)


def test_a_prompt_beyond_the_context_fails(model, processor):
    with pytest.raises(RowError, match="context is 4,096"):
        omni_prompter(model, processor).for_clips(CLIP).prompt(question_row(0, "x" * 4096))


def test_audio_settings(model, processor):
    assert omni_prompter(model, processor).sampling_rate == 16000
    assert omni_prompter(model, processor, include_audio=False).sampling_rate is None
    with pytest.raises(RefusedError, match=r"audio_sampling_rate 8000 .* takes 16000"):
        omni_prompter(model, processor, audio_sampling_rate=8000)


def test_the_end_of_a_turn_ends_an_answer_whatever_the_generation_config_says(processor):
    model = make_model()
    model.generation_config.eos_token_id = [99]
    prompter = omni_prompter(model, processor)
    assert [prompter.is_complete([token]) for token in (99, processor.tokenizer.eos_token_id, 98)] == [
        True,
        True,
        False,
    ]


def test_other_models_cannot_go_without_frame_times():
    with pytest.raises(RefusedError, match="would invent times"):
        VlmPrompter(make_spec(include_video_metadata=False), *make_smolvlm())


def test_at_a_variable_rate_the_model_is_told_each_pictures_own_time(model, processor):
    clip = replace(SILENT, frames=SILENT.frames[:2], frame_indices=[0, 1], fps=10.0, ticks=[0, 425])
    prompt = omni_prompter(model, processor).for_clips(clip).prompt(question_row(0, "When?"))
    assert "42.50 seconds" in processor.tokenizer.decode(prompt.request.tokens)


AROUND = Row(0, {}, (Turn("user", ("Look <image>: ", MediaRef("a.mp4"), " Who?")),))


def test_text_before_the_clip_stays_before_it(model, processor):
    row = Row(0, {}, (Turn("user", ("Look: ", MediaRef("a.mp4"), " Who?")),))
    request, messages, _ = omni_prompter(model, processor).for_clips(CLIP).prompt(row)
    stock = stock_inputs(processor, CLIP, " Who?", "Look: <video>\n<so_embedding>\n")
    assert request.tokens.tolist() == stock["input_ids"][0].tolist()
    assert messages == [{"role": "user", "content": "Look: <video>\n<so_embedding>\n Who?"}]


def test_another_models_template_keeps_the_order_of_parts_or_the_row_fails():
    model, processor = make_qwen2_vl()
    prompter = VlmPrompter(make_spec(), model, processor)
    text = processor.tokenizer.decode(prompter.for_clips(CLIP).prompt(AROUND).request.tokens)
    assert text.index("Look <image>: ") < text.index("<|video_pad|>") < text.index("Who?")
    processor.chat_template = "<|video_pad|>{% for part in messages[0].content %}{{ part.text }}{% endfor %}"
    with pytest.raises(RowError, match="would reorder"):
        prompter.for_clips(CLIP).prompt(AROUND)


def test_reasoning_is_refused_where_the_template_has_no_switch():
    with pytest.raises(RefusedError, match="no thinking switch"):
        VlmPrompter(make_spec(reasoning=True), *make_smolvlm())


def test_a_run_of_format_1_goes_on_without_the_stop_strings_that_it_passed_over(processor):
    model, said = make_model(), processor.tokenizer.encode("Ace!")
    model.generation_config.stop_strings = "e!"
    for continues in (False, True):
        settings = make_spec().with_format_1(continues)
        assert OmniPrompter(settings, model, processor, raw_frames=True).is_complete(said) != continues

"""Images, sound alone, several media in a row and the blind baseline on Nemotron Omni, against stock transformers."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from transformers.models.nemotron_h_omni.modeling_nemotron_h_omni import compute_retention_mask
from transformers.video_utils import VideoMetadata

from avlm.engine.jobs import Features, Sampling
from avlm.errors import RowError
from avlm.families.loaded import Placement
from tests.checkpoints import helpers
from tests.engine.running import Running
from tests.engine.test_variants import RADIO, save_adapter
from tests.support.engines import LogitsLog, answer_all, make_job, omni_prompter
from tests.support.inputs import noise_clip
from tests.support.several_media import clips_in, image, row_of, silent, sound, unseen
from tests.support.tiny_omni import make_model, make_processor, stock_logits

QUESTIONS = ["Who served?", "In or out?"]
IMAGE, WIDE = image(1), image(2, size=(136, 2000))  # one grows, and one keeps about its size
# At 0.64 s the last token of sound is masked, and so depends on how far the sound is padded.
LEFT, RIGHT = noise_clip(3, frames=4, seconds_of_sound=0.64), noise_clip(4, frames=4, seconds_of_sound=1)
SQUARE = noise_clip(5, frames=7, size=(64, 64), seconds_of_sound=0)
V, A = "<video>\n", "<so_embedding>\n"
# A row's turns, and their text before the question.
STOCK = {
    "an image": ([[IMAGE]], ["<image>\n"]),
    "two images": ([[IMAGE, WIDE]], ["<image 1><image> <image 2><image>\n"]),
    "sound alone": ([[sound(6)]], [A]),
    "two videos": ([[silent(LEFT), silent(RIGHT)]], [V + V]),
    "two cameras with sound": ([["1: ", LEFT, "2: ", RIGHT]], [f"1: {V}{A}2: {V}{A}"]),
    "blind, with sound": ([[unseen(LEFT), unseen(IMAGE)]], [A]),
    "blind, without": ([["See ", unseen(SQUARE), "this. "]], ["See this. "]),
}
MIXED = (
    [[sound(6), LEFT, IMAGE, "Seen?"], ["Yes."], [SQUARE]],
    [f"{A}{V}{A}<image>\nSeen?", "Yes.", "<video>"],
)


@pytest.fixture(scope="module", params=["fast", "plain"])
def running(request, native, device):
    return Running(native, device, engine=request.param)


def answers(running, model, turns, **changes):
    """Each question's tokens and logits."""
    model.apply()
    running.log = LogitsLog()
    rows = [row_of(turns, question, index) for index, question in enumerate(QUESTIONS)]
    job = replace(make_job(model.prompter, clips_in(turns), rows, [3, 2], Sampling(3)), **changes)
    outcomes = answer_all(running.engine, [job])
    assert [outcomes[row.index].error for row in rows] == [None, None]
    return [(outcomes[row.index].tokens, running.log.of(outcomes[row.index])) for row in rows]


def chat(processor, texts, question):
    contents = [*texts[:-1], texts[-1] + question]
    messages = [{"role": "assistant" if n % 2 else "user", "content": text} for n, text in enumerate(contents)]
    return processor.apply_chat_template(messages, add_generation_prompt=True, enable_thinking=False)


def processed(processor, text, clips):
    videos = [clip for clip in clips if clip.kind == "video" and len(clip.frames)]
    media = {
        "images": [clip.frames[0] for clip in clips if clip.kind == "image" and len(clip.frames)],
        "videos": [clip.frames for clip in videos],
        "video_metadata": [
            VideoMetadata(total_num_frames=len(clip.frames), fps=clip.fps, frames_indices=clip.frame_indices)
            for clip in videos
        ],
        "audio": [clip.sound for clip in clips if clip.sound is not None],
    }
    return dict(processor(text=text, **{name: given for name, given in media.items() if given}, return_tensors="pt"))


def assert_stock_logits(found, model, processor, turns, texts):
    for question, (tokens, logits) in zip(QUESTIONS, found, strict=True):
        inputs = processed(processor, chat(processor, texts, question), clips_in(turns))
        assert_close(logits, stock_logits(model, inputs, tokens))


def assert_close(logits, expected):
    print(f"largest gap between logits: {(gap := (logits - expected).abs().max()):.1e}")
    assert gap < 1e-4


@pytest.mark.parametrize(("turns", "texts"), STOCK.values(), ids=STOCK)
def test_logits_equal_a_full_stock_pass_at_every_step(running, processor, device, turns, texts):
    assert_stock_logits(answers(running, running.first, turns), make_model().to(device), processor, turns, texts)


def test_two_videos_are_pruned_as_transformers_prunes_them(running, processor, device):
    (turns, texts), model = STOCK["two cameras with sound"], make_model().to(device)
    model.video_pruning_rate = 0.3
    variant = running.variant(engine=running.first.prompter.spec.execution.engine, video_pruning_rate=0.3)
    assert_stock_logits(answers(running, variant, turns), model, processor, turns, texts)


@pytest.mark.parametrize("rate", [0, 0.4])
@torch.no_grad()
def test_media_that_transformers_cannot_batch_are_as_its_towers_make_each(running, processor, device, rate):
    (turns, texts), model = MIXED, make_model().to(device)
    variant = running.variant(engine=running.first.prompter.spec.execution.engine, video_pruning_rate=rate)
    clips, features, kept = clips_in(turns), [], []
    prompts = [chat(processor, texts, question) for question in QUESTIONS]
    for clip in (clip for clip in clips if len(clip.frames)):
        own = processed(processor, f"<{clip.kind}>", [silent(clip)])
        expanded = processor.decode(own.pop("input_ids")[0]).replace("<image>", "\0")
        prompts = [prompt.replace(f"<{clip.kind}>", expanded, 1) for prompt in prompts]
        own = {name: value.to(device) for name, value in own.items() if name != "attention_mask"}
        features += getattr(model, f"get_{clip.kind}_features")(**own).pooler_output
        tubelets = own["pixel_values_videos"].shape[1] if clip.kind == "video" else 1
        kept.append(compute_retention_mask(features[-1], tubelets, rate))

    for prompt, (tokens, logits) in zip(prompts, answers(running, variant, turns), strict=True):
        inputs = processed(processor, prompt.replace("\0", "<image>"), list(map(unseen, clips)))
        ids = torch.cat([inputs.pop("input_ids")[0], torch.tensor(tokens)[:-1]]).to(device)
        embeddings, stays = model.get_input_embeddings()(ids), torch.ones_like(ids, dtype=torch.bool)
        embeddings[ids == model.image_token_id] = torch.cat(features)
        stays[ids == model.image_token_id] = torch.cat(kept)
        heard = {name: inputs[name] for name in ("input_features", "input_features_mask")}
        expected = model(ids[None, stays], inputs_embeds=embeddings[None, stays], **heard).logits
        assert_close(logits, expected[0, -len(tokens) :].cpu())


@pytest.mark.parametrize("engine", ["fast", "plain"])
def test_at_temporal_size_1_an_image_has_each_variants_image_embedder(native, processor, tmp_path, engine):
    folded, (turns, texts) = helpers.fold(shutil.copytree(native, tmp_path / "folded")), STOCK["an image"]
    adapter = save_adapter(tmp_path / "adapter", folded, [f"{RADIO}.patch_generator.embedder"])
    running, adapted = Running(folded, engine=engine, adapter_path=adapter), make_model()
    embedder = adapted.vision_model.embeddings.patch_projection.weight
    a, b = helpers.low_rank(embedder.shape)
    embedder.data += 2 * b @ a
    for model, stock in ((running.first, adapted), (running.variant(engine=engine), make_model())):
        assert_stock_logits(answers(running, model, turns), stock, processor, turns, texts)


def test_an_export_of_temporal_size_1_fails_an_image(native, tmp_path):
    folded = helpers.fold(shutil.copytree(native, tmp_path / "folded"))
    helpers.export_spec(helpers.make_spec(model_path=folded), tmp_path / "out")
    with pytest.raises(RowError, match="has an image, and an export of temporal size 1 has no image embedder"):
        helpers.run_loader(tmp_path / "out").prompter.for_clips(IMAGE)


def test_an_adapters_image_settings_are_followed_and_set_its_features_apart(native, tmp_path):
    settings = {"min_num_patches": 16, "max_num_patches": 64, "image_mean": [0.1, 0.2, 0.3]}
    like = save_adapter(tmp_path / "adapter", native, [helpers.IN_PROJ])
    (like / "processor_config.json").write_text(json.dumps({"image_processor": settings}))
    running, processor, (turns, texts) = Running(native), make_processor(), STOCK["two images"]
    processor.image_processor = type(processor.image_processor)(**settings)
    variant = running.variant(shown_like=like)
    assert_stock_logits(answers(running, variant, turns), make_model(), processor, turns, texts)

    del settings["image_mean"]  # which video may take too
    (like / "processor_config.json").write_text(json.dumps({"image_processor": settings}))
    assert running.variant(shown_like=like).towers != running.first.towers == running.variant().towers


def test_shared_features_stand_in_for_all_of_a_rows_media(native, device):
    running = Running(native, device, video_pruning_rate=0.4)
    for turns, _ in (MIXED, STOCK["blind, without"]):
        box = Features()
        first = answers(running, running.first, turns, features=box)
        blank = [[part if isinstance(part, str) else part.without_pictures() for part in parts] for parts in turns]
        again = answers(running, running.first, blank, features=box, media={})
        torch.testing.assert_close(again, first, atol=1e-5, rtol=0)


def test_a_dry_load_gives_the_prompt_on_blank_clips(native, processor):
    spec, sources = helpers.trained_settings(native, engine="plain", video_pruning_rate=0.4)
    dry = helpers.family_of(spec).load(spec, sources, Placement(torch.device("meta"), torch.float32)).prompter
    real, clips = omni_prompter(make_model(), processor, video_pruning_rate=0.4), clips_in(MIXED[0])
    blank = dry.for_clips(*(clip.without_pictures() for clip in clips)).prompt(row_of(MIXED[0]))
    assert blank.request.tokens.tolist() == real.for_clips(*clips).prompt(row_of(MIXED[0])).request.tokens.tolist()


@pytest.mark.parametrize(
    ("turns", "texts", "settings"),
    [
        (*MIXED, {}),
        ([[IMAGE, "or", IMAGE, IMAGE]], ["<image>\nor<image 2><image> <image 3><image>\n"], {}),
        ([[IMAGE, IMAGE, LEFT]], ["<image><image><video><so_embedding>"], {"single_line": True}),
        ([[unseen(SQUARE)], ["Yes."], [unseen(LEFT)]], ["", "Yes.", A], {}),
    ],
)
def test_the_record_shows_the_placeholders_where_the_row_has_its_media(processor, turns, texts, settings):
    prompts = omni_prompter(make_model(), processor, **settings).for_clips(*clips_in(turns))
    assert [message["content"] for message in prompts.prompt(row_of(turns)).messages] == texts


def test_sound_alone_fails_without_an_audio_tower_unless_sound_is_turned_off(processor):
    model, unheard = make_model(), silent(sound(6))
    model.audio_tower = None
    with pytest.raises(RowError, match="has sound alone, and this model has no audio tower"):
        omni_prompter(model, processor).for_clips(SQUARE, unheard)
    prompts = omni_prompter(model, processor, include_audio=False).for_clips(unheard)
    assert prompts.prompt(row_of([[unheard]], "Who?")).messages == [{"role": "user", "content": "Who?"}]


@pytest.mark.parametrize(
    ("parts", "advice"),
    [
        ([IMAGE] * 16, r"for its images\) .*; show fewer or smaller images"),
        ([SQUARE, *[IMAGE] * 15], "frames and images.*; lower max_video_frames or show fewer or smaller images"),
        ([IMAGE, "x" * 4000, IMAGE], "; shorten the row's text"),
        ([sound(6, seconds=170)] * 2, "; shorten the sound"),
    ],
)
def test_past_the_context_the_advice_fits_the_medium(processor, parts, advice):
    with pytest.raises(RowError, match=f"{advice}$"):
        omni_prompter(make_model(), processor).for_clips(*clips_in([parts])).prompt(row_of([parts]))

"""The engine in bf16 on a GPU, on a model of the real width with fewer layers."""

import copy
import json

import pytest
import torch
from transformers.models import nemotron_h_omni as omni

from avlm.config.resolve import CHECKOUT_ROOT
from avlm.engine.jobs import Sampling
from avlm.engine.packed.planner import Capacity
from avlm.families.loaded import Placement
from avlm.families.omni import model as omni_model
from avlm.families.omni.prompts import OmniPrompter
from avlm.families.omni.resident import on_packed_engine
from avlm.inference.common.run_inference import run_inference
from avlm.runs.job import JobSpec
from tests.support import tiny_omni
from tests.support.engines import LogitsLog, answer_all, hybrid_engine, make_job, omni_encoder, omni_prompter
from tests.support.inputs import hf_row, make_spec, noise_clip, question_row, read_rows, write_clip, write_rows

QUESTIONS = [f"Question {number}: " + "who hit the ball and where? " * (1 + number % 5) for number in range(12)]


@pytest.fixture(scope="module")
def processor():
    return tiny_omni.make_processor(patches=1024)


@pytest.fixture(scope="module")
def models(gpu):
    """The same weights in bf16 and in float32."""
    values = json.loads((CHECKOUT_ROOT / "benchmarks/omni-full-config.json").read_text())
    tiny = tiny_omni.make_config()
    values |= {"image_token_id": tiny.image_token_id, "audio_token_id": tiny.audio_token_id}
    values["text_config"] |= {"vocab_size": 272, "layers_block_type": values["text_config"]["layers_block_type"][:7]}
    values["vision_config"]["num_hidden_layers"] = values["audio_config"]["num_hidden_layers"] = 2
    built = []
    for dtype in (torch.bfloat16, torch.float32):
        config = omni.NemotronH_Omni_Reasoning_V3_Config(**copy.deepcopy(values))
        built.append(tiny_omni.randomise(omni_model.allocate_model(config, 2, Placement(gpu, dtype))))
        built[-1].language_model.lm_head.weight[: len(tiny_omni.SPECIAL_TOKENS)] = 0
    return built


def test_bf16_logits_are_as_near_to_float32_as_stock_bf16s(models, processor):
    model, exact_model = models
    prompter, log = omni_prompter(model, processor), LogitsLog()
    clips = [noise_clip(seed, frames=6, size=(360, 640), seconds_of_sound=3) for seed in range(2)]
    rows = [[question_row(12 * clip + n, question) for n, question in enumerate(QUESTIONS)] for clip in range(2)]
    engine = hybrid_engine(model, prompter, Capacity(rows=20, kv_tokens=16384, pass_tokens=2048), log)
    outcomes = answer_all(
        engine,
        [
            make_job(prompter, clip, clip_rows, sampling=Sampling(24))
            for clip, clip_rows in zip(clips, rows, strict=True)
        ],
    )

    ours, stock = [], []
    for index, outcome in outcomes.items():
        inputs = tiny_omni.stock_inputs(processor, clips[index // 12], QUESTIONS[index % 12])
        exact = tiny_omni.stock_logits(exact_model, inputs, outcome.tokens)
        for distances, logits in (
            (ours, log.of(outcome)),
            (stock, tiny_omni.stock_logits(model, inputs, outcome.tokens)),
        ):
            distances += ((logits - exact).norm(dim=1) / exact.norm(dim=1)).tolist()
    # A flipped choice of expert moves a step a long way, so the mean shows those and the median the rounding.
    for measure in (torch.mean, torch.median):
        fast_distance, stock_distance = measure(torch.tensor(ours)), measure(torch.tensor(stock))
        print(f"{measure.__name__} distance from float32: fast {fast_distance:.4f}, stock {stock_distance:.4f}")
        assert fast_distance <= 1.5 * stock_distance


def test_reproducible_text_does_not_depend_on_the_other_clips_or_their_order(models, processor, native, tmp_path):
    clips = [write_clip(tmp_path / f"{seed}.mp4", frames=10 + 5 * seed, seed=seed) for seed in range(6)]

    def texts(order, **changes):
        rows = [hf_row(clips[n], text, id=f"{n} {text}") for n in order for text in QUESTIONS]
        paths = {
            "model_path": native,
            "data_path": write_rows(tmp_path / "rows.jsonl", rows),
            "base_output_dir": tmp_path,
        }
        spec = make_spec(**paths, max_new_tokens=40, **changes)
        model, prompter = models[0], OmniPrompter(spec, models[0], processor, raw_frames=True)
        loaded = on_packed_engine(model, prompter, omni_encoder(model, prompter), Placement(model.device, model.dtype))
        summary = run_inference(JobSpec.of(spec), lambda *_: loaded)
        assert summary.failed == 0
        return {record["id"]: record["reasoning_trace"] for record in read_rows(summary.predictions)}

    everything = texts(range(6), reproducible=True)
    assert len(set(everything.values())) > 36
    for order in ([5, 0, 3, 1, 4, 2], [4, 1]):
        assert texts(order, reproducible=True, decode_workers=len(order)).items() <= everything.items()

"""The fast engine against stock transformers. Wrong state mostly gives the right tokens, so these compare logits."""

from dataclasses import replace

import pytest
import torch

from avlm.engine.jobs import Sampling
from avlm.engine.packed.planner import Capacity
from avlm.engine.plain import PlainEngine
from tests.support.engines import ROOMY, LogitsLog, answer_all, hybrid_engine, make_job, omni_prompter
from tests.support.inputs import noise_clip, question_row
from tests.support.tiny_omni import make_model, stock_inputs, stock_logits

Q1, Q2 = "Who served?", "Where did the third shot of the rally land, and was it in or out?\n(A) in\n(B) out"
SYSTEM = ({"role": "system", "content": "Be brief."},)
# For each clip: its questions, the turns before each, and the length of each answer.
CLIPS = [
    (noise_clip(1), [(Q1, (), 5), (Q2, (), 9), (Q1, (), 5), ("", (), 1), ("Who", (), 99), (Q1, SYSTEM, 4)]),
    (noise_clip(2, frames=2, size=(64, 64), seconds_of_sound=0), [(Q2, (), 2), (Q2 * 2, (), 7), (Q1, (), 3)]),
    (None, [(Q2, (), 6)]),
    (noise_clip(3, frames=1, seconds_of_sound=0.32), [(Q1, (), 8)]),
    (noise_clip(4, frames=8), [(f"{number}?" * number, (), 1 + number % 4) for number in range(1, 8)]),
]
CAPACITIES = {
    "all in one pass": ROOMY,
    "prompts cut into many passes": Capacity(rows=16, kv_tokens=8192, pass_tokens=37),
    "slots reused": Capacity(rows=3, kv_tokens=8192, pass_tokens=300),
    "keys reused": Capacity(rows=16, kv_tokens=620, pass_tokens=2048),
    "one row at a time": Capacity(rows=1, kv_tokens=8192, pass_tokens=2048),
}


def run_clips(model, processor, sampling, capacity, clips=CLIPS):
    """Each row's outcome, its logits, and its inputs as the stock processor makes them."""
    prompter = omni_prompter(model, processor)
    jobs, inputs = [], []
    for clip, questions in clips:
        rows = [
            question_row(len(inputs) + place, question, before, has_clip=clip is not None)
            for place, (question, before, _) in enumerate(questions)
        ]
        jobs.append(make_job(prompter, clip, rows, [length for *_, length in questions], sampling))
        inputs += [stock_inputs(processor, clip, question, before=before) for question, before, _ in questions]
    log = LogitsLog()
    outcomes = answer_all(hybrid_engine(model, prompter, capacity, log), jobs)
    assert [outcome.error for outcome in outcomes.values() if outcome.error] == []
    return [(outcomes[index], log.of(outcomes[index]), row_inputs) for index, row_inputs in enumerate(inputs)]


def assert_stock_logits(model, results):
    assert results
    for outcome, logits, inputs in results:
        torch.testing.assert_close(logits, stock_logits(model, inputs, outcome.tokens), atol=1e-4, rtol=0)
        assert outcome.tokens == logits.argmax(dim=1).tolist()


@pytest.mark.parametrize("capacity", CAPACITIES.values(), ids=CAPACITIES)
def test_logits_equal_a_full_stock_pass_at_every_step(processor, device, capacity):
    model = make_model().to(device)
    results = run_clips(model, processor, Sampling(max_new_tokens=10), capacity)

    assert_stock_logits(model, results)
    endings = [(len(outcome.tokens), outcome.finish_reason) for outcome, *_ in results]
    lengths = [length for _, questions in CLIPS for *_, length in questions]
    assert endings == [(length, "stop") if length <= 10 else (10, "length") for length in lengths]


@pytest.mark.parametrize(
    "changes",
    [
        {"moe_latent_size": 12},
        {"use_bias": True, "mlp_bias": True, "use_conv_bias": False, "norm_topk_prob": False},
        {"time_step_limit": (0.5, 0.8), "conv_kernel": 2},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_other_shapes_of_the_family(processor, changes):
    model = make_model(**changes)
    assert_stock_logits(model, run_clips(model, processor, Sampling(4), ROOMY, CLIPS[:1]))


def test_the_oracle_tells_clips_apart_by_picture_and_by_sound(processor):
    """Otherwise the tests above would pass with a clip's state given to another's rows."""
    model, clip, other = make_model(), noise_clip(1), noise_clip(2)
    logits = [
        stock_logits(
            model, stock_inputs(processor, type(clip)(seen.frames, clip.frame_indices, 30, heard.sound), Q2), [0]
        )
        for seen, heard in ((clip, clip), (other, clip), (clip, other))
    ]
    assert (logits[0] - logits[1]).abs().max() > 1e-2
    assert (logits[0] - logits[2]).abs().max() > 1e-2


@pytest.mark.parametrize("penalty, ngram_size", [(1.0, 0), (1.7, 0), (0.2, 2), (0.2, 3), (1.0, 1)])
def test_tokens_equal_stock_generate_with_penalties(processor, device, penalty, ngram_size):
    model, sampling = make_model().to(device), Sampling(14, penalty, ngram_size)
    rows = [question_row(index, question) for index, question in enumerate([Q1, Q2, "abababab", Q1])]
    prompter = omni_prompter(model, processor)
    fast = hybrid_engine(model, prompter, Capacity(rows=2, kv_tokens=4096, pass_tokens=512))
    stock_job = make_job(omni_prompter(model, processor, raw_frames=False), noise_clip(1), rows, sampling=sampling)

    assert answer_all(fast, [make_job(prompter, noise_clip(1), rows, sampling=sampling)]) == answer_all(
        PlainEngine(model), [stock_job]
    )


def test_requests_of_one_pass_each_follow_their_own_sampling(processor, device):
    model = make_model().to(device)
    samplings = [
        Sampling(14),
        Sampling(9, 0.2, 2),
        Sampling(12, 1.7),
        Sampling(11, 0.2),
        Sampling(14),
        Sampling(6, 1, 1),
    ]

    def jobs(raw_frames):
        rows = [question_row(index, "abababab") for index in range(len(samplings))]
        job = make_job(omni_prompter(model, processor, raw_frames), noise_clip(1), rows)
        return [replace(job, requests=[replace(request, sampling=samplings[request.key]) for request in job.requests])]

    three_slots = hybrid_engine(model, omni_prompter(model, processor), replace(ROOMY, rows=3))
    expected = answer_all(PlainEngine(model), jobs(raw_frames=False))
    assert answer_all(three_slots, jobs(raw_frames=True)) == expected
    assert len({tuple(outcome.tokens[:6]) for outcome in expected.values()}) >= 3


@pytest.mark.parametrize("is_fast", [True, False], ids=["fast", "plain"])
def test_a_script_begins_the_answer_of_its_own_row_only(processor, device, is_fast):
    model, sampling, log, clip = make_model().to(device), Sampling(6), LogitsLog(), noise_clip(1)
    prompter, scripts = omni_prompter(model, processor, raw_frames=is_fast), [range(40, 60), [], [77, 99], []]
    job = make_job(prompter, clip, [question_row(index, Q1) for index in range(4)], sampling=sampling)
    job = replace(job, requests=[replace(request, script=scripts[request.key]) for request in job.requests])
    one_slot = replace(ROOMY, rows=1)
    engine = hybrid_engine(model, prompter, one_slot, log) if is_fast else PlainEngine(model, log)

    for index, outcome in answer_all(engine, [job]).items():
        logits, script = stock_logits(model, stock_inputs(processor, clip, Q1), outcome.tokens), scripts[index][:6]
        torch.testing.assert_close(log.of(outcome), logits, atol=1e-4, rtol=0)
        assert outcome.tokens == [*script, *logits.argmax(dim=1).tolist()[len(script) :]]

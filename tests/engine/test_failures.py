"""What goes wrong with one row or clip inside the engine stays with it."""

from dataclasses import replace

import pytest
import torch

from avlm.engine.jobs import NON_FINITE
from avlm.engine.packed.planner import Capacity
from avlm.engine.packed.sizing import GIB, PASS_TOKENS, Sizing
from avlm.engine.packed.stack import LayerStack
from avlm.engine.plain import PlainEngine
from avlm.engine.replica import Replica
from avlm.errors import RefusedError
from tests.support.engines import answer_all, hybrid_engine, make_job, omni_prompter
from tests.support.inputs import noise_clip, question_row
from tests.support.tiny_omni import make_model

CAPACITY = Capacity(rows=6, kv_tokens=9000, pass_tokens=2048)
LONG_CLIP_ROWS = {2, 3}


@pytest.fixture
def answer(processor):
    def answer(model, plain=False):
        prompter = omni_prompter(model, processor, raw_frames=not plain, max_new_tokens=5)
        clips = [noise_clip(seed, frames=24 if seed == 1 else 2) for seed in range(5)]
        jobs = [
            make_job(prompter, clip, [question_row(2 * number, "Who?"), question_row(2 * number + 1, "Why%?")])
            for number, clip in enumerate(clips)
        ]
        return answer_all(PlainEngine(model) if plain else hybrid_engine(model, prompter, CAPACITY), jobs)

    return answer


def assert_only_these_fail(outcomes, undisturbed, failing, cause):
    assert outcomes.keys() == undisturbed.keys() > failing
    for index, outcome in outcomes.items():
        assert cause in outcome.error if index in failing else outcome == undisturbed[index]


def test_out_of_memory_means_smaller_passes(answer, monkeypatch):
    undisturbed, forward = answer(make_model()), LayerStack.__call__

    def forward_within_limit(stack, embeddings, batch):
        hidden = forward(stack, embeddings, batch)  # fails late, with every row's state already changed
        if len(embeddings) > 600:
            raise torch.OutOfMemoryError("full")
        return hidden

    monkeypatch.setattr(LayerStack, "__call__", forward_within_limit)
    assert answer(make_model()) == undisturbed


@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize("error", [torch.OutOfMemoryError, ValueError])
def test_a_clip_that_never_fits_or_breaks_an_encoder_fails_alone(answer, plain, error):
    model = make_model()
    undisturbed = answer(model, plain)

    def refuse_long_clips(module, arguments):
        if len(arguments[0]) > 1:
            raise error("too long")

    model.vision_model.embeddings.video_patch_projection.register_forward_pre_hook(refuse_long_clips)
    assert_only_these_fail(answer(model, plain), undisturbed, LONG_CLIP_ROWS, f"{error.__name__}: too long")


@pytest.mark.parametrize("plain", [False, True])
def test_logits_that_are_not_finite_are_no_answer(answer, processor, plain):
    model = make_model()
    poisoned = processor.tokenizer.convert_tokens_to_ids("%")
    model.language_model.lm_head.weight.data[poisoned] = 0  # no clean row may write it
    undisturbed = answer(model, plain)
    model.language_model.model.embeddings.weight.data[poisoned] = torch.nan
    assert_only_these_fail(answer(model, plain), undisturbed, {1, 3, 5, 7, 9}, NON_FINITE)


def test_state_fits_beside_the_weights_or_the_run_is_refused():
    slot, token = 49 << 20, 6144
    for free in (2 * GIB, 16 * GIB, 77 * GIB):
        capacity = Sizing().choose(free, slot, token, "cuda")
        assert (capacity.slots + 1) * slot + capacity.kv_tokens * token <= free - min(free // 2, 3 * GIB)
    for_thinking = Sizing().for_answers_of(20480)
    usual, long = (sizing.choose(16 * GIB, slot, token, "cuda") for sizing in (Sizing(), for_thinking))
    assert long.kv_tokens > usual.kv_tokens and long.rows < usual.rows
    asked = replace(for_thinking, batch_size=usual.rows).choose(16 * GIB, slot, token, "cuda")
    assert asked.rows == usual.rows and usual.kv_tokens <= asked.kv_tokens < long.kv_tokens
    assert Sizing(7).choose(16 * GIB, slot, token, "cuda").rows == 7
    with pytest.raises(RefusedError, match=r"batch_size 999 doesn't fit.*at most \d+"):
        Sizing(999).choose(16 * GIB, slot, token, "cuda")
    with pytest.raises(RefusedError, match="no row fits"):
        Sizing().choose(GIB // 10, slot, token, "cuda")


@pytest.mark.parametrize(("free", "batch_size", "share"), [(77, None, 1), (16, None, 0.5), (16, 32, 1), (16, 200, 0.5)])
def test_passes_are_shorter_when_the_rows_take_all_memory(free, batch_size, share):
    assert Sizing(batch_size).choose(free * GIB, 49 << 20, 6144, "cuda").pass_tokens == share * PASS_TOKENS


@pytest.mark.parametrize(
    ("dtype", "ranks", "share"), [(torch.bfloat16, 1, 1), (torch.float32, 1, 0.5), (torch.bfloat16, 2, 0.5)]
)
def test_passes_are_shorter_in_float32_and_on_a_split_replica(dtype, ranks, share, monkeypatch):
    monkeypatch.setattr(Replica, "least", lambda *_: 16 * GIB)
    stack = LayerStack(make_model().language_model.model.to(dtype), Replica(ranks), Sizing(1, max_kv_tokens=9))
    assert stack.capacity.pass_tokens == share * PASS_TOKENS


def test_a_clip_that_never_fits_leaves_the_passes_of_later_ones_as_large(processor):
    model = make_model()
    prompter = omni_prompter(model, processor, max_new_tokens=5)
    jobs = [make_job(prompter, noise_clip(n, seconds_of_sound=n == 0), [question_row(n, "Who?")]) for n in range(3)]
    engine = hybrid_engine(model, prompter, CAPACITY)

    def run_out_of_memory(*_):
        raise torch.OutOfMemoryError("full")

    model.audio_tower.register_forward_pre_hook(run_out_of_memory)
    assert [index for index, outcome in answer_all(engine, jobs).items() if outcome.error] == [0]
    assert engine._runner.capacity == CAPACITY

import pytest
import torch

from avlm.engine.forked import ForkedEngine
from avlm.engine.jobs import Sampling
from avlm.engine.plain import PlainEngine
from avlm.families.stock.prompts import VlmPrompter
from tests.support.engines import LogitsLog, answer_all, make_job
from tests.support.inputs import make_spec, noise_clip, question_row
from tests.support.tiny_omni import stock_logits
from tests.support.tiny_vlms import make_smolvlm, stock_inputs

QUESTIONS = ["Who?", "\nWhere did the third shot land?", "Who?", "a", "Was it in or out?"]


def jobs_for(model, processor, sampling, lengths=None):
    prompter = VlmPrompter(make_spec(), model, processor)
    rows = [[question_row(5 * clip + n, question) for n, question in enumerate(QUESTIONS)] for clip in range(2)]
    return [make_job(prompter, noise_clip(clip), rows[clip], lengths, sampling) for clip in range(2)]


@pytest.mark.parametrize("batch_size", [None, 2])
def test_logits_equal_a_full_stock_pass_at_every_step(device, batch_size):
    model, processor = make_smolvlm()
    model.to(device)
    encodings, log = [], LogitsLog()
    model.model.vision_model.register_forward_hook(lambda *_: encodings.append(1))
    outcomes = answer_all(
        ForkedEngine(model, batch_size, log), jobs_for(model, processor, Sampling(6), [3, 9, 3, 1, 5])
    )

    assert len(encodings) == 2
    assert [len(outcomes[index].tokens) for index in range(5)] == [3, 6, 3, 1, 5]
    for index, outcome in outcomes.items():
        inputs = stock_inputs(processor, noise_clip(index // 5), QUESTIONS[index % 5])
        torch.testing.assert_close(log.of(outcome), stock_logits(model, inputs, outcome.tokens), atol=1e-4, rtol=0)


def test_tokens_equal_stock_generate_with_penalties_and_without_a_clip():
    model, processor = make_smolvlm()
    jobs = jobs_for(model, processor, sampling := Sampling(8, repetition_penalty=0.3, no_repeat_ngram_size=2))
    jobs.append(
        make_job(
            VlmPrompter(make_spec(), model, processor),
            None,
            [question_row(10, "Hi", has_clip=False)],
            sampling=sampling,
        )
    )
    outcomes = answer_all(ForkedEngine(model, None), jobs)
    assert outcomes == answer_all(PlainEngine(model), jobs)
    assert all(outcome.tokens for outcome in outcomes.values())


def test_out_of_memory_means_fewer_rows_at_once():
    model, processor = make_smolvlm()
    engine, jobs = ForkedEngine(model, None), jobs_for(model, processor, Sampling(4))
    undisturbed = answer_all(engine, jobs)

    def fit_two_rows(module, arguments):
        if len(arguments[0]) > 2:
            raise torch.OutOfMemoryError("full")

    model.lm_head.register_forward_pre_hook(fit_two_rows)
    assert answer_all(engine, jobs) == undisturbed

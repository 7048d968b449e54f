"""Samples, thinking budgets and choices on each engine, against full stock forward passes."""

import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from avlm.engine import forked
from avlm.engine.choices import Choices
from avlm.engine.draft import Draft
from avlm.engine.jobs import NON_FINITE, Request, Sampling
from avlm.engine.packed.planner import Capacity
from avlm.engine.plain import PlainEngine
from avlm.errors import RefusedError
from avlm.families.qwen_vl.prompts import QwenPrompter
from tests.support import tiny_omni, tiny_vlms
from tests.support.engines import ROOMY, LogitsLog, answer_all, hybrid_engine, make_job, omni_prompter
from tests.support.inputs import make_spec, noise_clip, question_row

CLIP = noise_clip(1, frames=2)
QUESTIONS = ["In or out?\n(A) in\n(B) out", "Who won? a) he b) she c) nobody", "Sum up."]
# The tokens that are each option's letter. The tokenizer joins `(A`, but not `(B`.
SPELLINGS = [{"A": ["A", "(A"], "B": ["B", "B)"]}, {"A": ["A", "(A", "a"], "B": ["B", "B)", "b"], "C": ["C", "c"]}]
SWITCH = "{% if enable_thinking %}<think>\n{% endif %}"
SAMPLING = {"temperature": 0.8, "top_k": 40, "top_p": 0.9, "seed": 7, "repetition_penalty": 1.3}
BUDGET = {"reasoning": True, "reasoning_budget": 4, "reasoning_grace": 1, "max_new_tokens": 12}


class Setup:
    """One of the engines, on a tiny model that it runs."""

    def __init__(self, engine, device):
        self.kind, self.is_omni = engine, engine != "forked"
        if self.is_omni:
            self.model, self.processor = tiny_omni.make_model(vocab_size=274), tiny_omni.make_processor()
        else:
            self.model, self.processor = tiny_vlms.make_qwen3_vl()
            self.processor.chat_template += SWITCH
        self.model.to(device)
        self.processor.tokenizer.add_tokens(["(A", " (", "B)"])

    def ids(self, text):
        return self.processor.tokenizer.encode(text, add_special_tokens=False)

    def prompter(self, kind, **settings):
        if self.is_omni:
            return omni_prompter(self.model, self.processor, raw_frames=kind == "packed", **settings)
        return QwenPrompter(make_spec(model_name="qwen_vl", **settings), self.model, self.processor)

    def answer(self, scripts=("",), kind=None, capacity=ROOMY, **settings):
        """By question and sample. Each script begins one sample, and only the limit ends it."""
        kind, self.log = kind or self.kind, LogitsLog()
        prompter = self.prompter(kind, **{"max_new_tokens": 6} | settings)
        rows = [replace(question_row(*row), fields={"evaluation_type": "mcq"}) for row in enumerate(QUESTIONS)]
        job = make_job(prompter, CLIP, rows)
        requests = [
            replace(request, key=(request.row, n), sample=n, script=self.ids(script), is_complete=lambda _: False)
            for request in job.requests
            for n, script in enumerate(scripts)
        ]
        engine = {
            "packed": lambda: hybrid_engine(self.model, prompter, capacity, self.log),
            "forked": lambda: forked.ForkedEngine(self.model, None, self.log),
            "plain": lambda: PlainEngine(self.model, self.log),
        }[kind]()
        outcomes = answer_all(engine, [replace(job, requests=requests)])
        assert [outcome.error for outcome in outcomes.values() if outcome.error] == []
        return outcomes

    def stock_logits(self, question, tokens, thinks=False):
        """Before each of the tokens, and after the last."""
        question += "\n\n{thinking token budget: 4}" if thinks else ""
        if self.is_omni:
            inputs = tiny_omni.stock_inputs(self.processor, CLIP, question, thinking=thinks)
        else:
            inputs = tiny_vlms.stock_inputs(self.processor, CLIP, question)
            opening = torch.tensor([self.ids("<think>\n") if thinks else []], dtype=torch.int64)
            inputs = {**inputs, "input_ids": torch.cat([inputs["input_ids"], opening], dim=1)}
            inputs["mm_token_type_ids"] = F.pad(inputs["mm_token_type_ids"], (0, opening.shape[1] + len(tokens)))
        return tiny_omni.stock_logits(self.model, inputs, [*tokens, 0])

    def assert_stock_logits(self, outcomes, thinks=False):
        for (row, _), outcome in outcomes.items():
            expected = self.stock_logits(QUESTIONS[row], outcome.tokens[:-1], thinks)
            torch.testing.assert_close(self.log.of(outcome), expected, atol=1e-4, rtol=0)

    def assert_stock_choices(self, outcome, start, thinks=False):
        row, before = outcome.key[0], outcome.tokens[:start]
        if row == 2:
            assert outcome.choice_logprobs is None
            return
        chances = 0
        for bracket in map(self.ids, ("(", " (")):
            first, second = self.stock_logits(QUESTIONS[row], [*before, *bracket], thinks)[-2:].softmax(dim=1)
            chances += first[bracket] * second
        chances += first
        expected = {
            letter: math.log(sum(chances[self.ids(text)] for text in texts)) for letter, texts in SPELLINGS[row].items()
        }
        assert outcome.choice_logprobs == pytest.approx(expected, abs=1e-4)  # of logarithms, which is stricter


@pytest.fixture(scope="module", params=["packed", "forked", "plain"])
def setup(request, device):
    return Setup(request.param, device)


def tokens_of(outcomes):
    return {key: list(outcome.tokens) for key, outcome in outcomes.items()}


def test_choices_are_stock_probabilities_and_change_no_token(setup):
    outcomes = setup.answer(["x", "\n x"], choice_probs=True, repetition_penalty=1.5)
    setup.assert_stock_logits(outcomes)
    for outcome in outcomes.values():
        setup.assert_stock_choices(outcome, start=2 * outcome.key[1])
    assert tokens_of(outcomes) == tokens_of(setup.answer(["x", "\n x"], repetition_penalty=1.5))


def test_an_answer_of_one_token_has_its_choices(setup):
    for outcome in setup.answer(["x"], choice_probs=True, max_new_tokens=1).values():
        setup.assert_stock_choices(outcome, start=0)


def test_a_thought_is_shut_when_it_is_spent_and_choices_follow_it(setup):
    # One runs past budget and grace. One ends with its last token, which the host hasn't seen at the limit.
    scripts = ["12345", "1234</think>xyz", "</think>\nx"]
    outcomes = setup.answer(scripts, choice_probs=True, **BUDGET)

    setup.assert_stock_logits(outcomes, thinks=True)
    for (_, sample), outcome in outcomes.items():
        if sample == 0:
            assert outcome.tokens[5:7] == setup.ids("</think>\n\n")
        setup.assert_stock_choices(outcome, start=[7, 5, 2][sample], thinks=True)


def test_a_thought_that_ends_in_time_is_left_alone(setup):
    for outcome in setup.answer(["1234</think>", "</think>"], **BUDGET).values():
        assert outcome.tokens[5:] == setup.log.of(outcome)[5:].argmax(dim=1).tolist()


def test_choices_are_read_before_the_generation_configs_options():
    setup = Setup("plain", "cpu")
    setup.model.generation_config.update(forced_eos_token_id=0, sequence_bias=[[setup.ids("B"), 2.0]])
    for outcome in setup.answer(["x"], choice_probs=True).values():
        setup.assert_stock_choices(outcome, start=0)


def test_a_probe_whose_logits_are_not_finite_fails_its_row():
    choices = Choices({"A": [1]}, brackets=[2], blanks=frozenset())
    draft = Draft(Request(0, [1], 0, Sampling(1), bool, choices=choices), [1])
    for logits in (torch.zeros(3), torch.full((3,), torch.nan)):
        draft.read_logits(logits)
    assert draft.outcome.error == NON_FINITE


def test_the_settings_reach_the_sampler():
    asked = Setup("plain", "cpu").prompter("plain", max_new_tokens=9, **SAMPLING)
    assert asked.sampling == Sampling(9, **SAMPLING)


def test_a_thought_that_never_ends_has_no_choices(setup):
    outcomes = setup.answer(["123"], choice_probs=True, reasoning=True, max_new_tokens=3)
    assert [outcome.choice_logprobs for outcome in outcomes.values()] == [None] * 3


@pytest.mark.parametrize("engine", ["packed", "forked"])
def test_forked_samples_have_stock_logits_and_the_tokens_of_transformers_filters(engine, device):
    setup = Setup(engine, device)
    outcomes = setup.answer([""] * 3, capacity=replace(ROOMY, rows=4), **SAMPLING)
    setup.assert_stock_logits(outcomes)
    assert len({tuple(outcome.tokens) for outcome in outcomes.values()}) == 9
    assert outcomes == setup.answer([""] * 3, "plain", **SAMPLING)


def assert_same_answers(outcomes, expected):
    assert tokens_of(outcomes) == tokens_of(expected)
    for key, outcome in outcomes.items():
        assert (outcome.choice_logprobs or {}) == pytest.approx(expected[key].choice_logprobs or {}, abs=1e-4)


def test_rows_whose_keys_move_or_are_evicted_give_the_same_answers(device):
    setup = Setup("packed", device)
    settings = {**SAMPLING, **BUDGET, "reasoning_budget": 25, "max_new_tokens": 50, "choice_probs": True}
    expected = setup.answer([""] * 2, **settings)
    last_logits = {key: setup.log.of(outcome) for key, outcome in expected.items()}

    outcomes = setup.answer([""] * 2, capacity=replace(ROOMY, kv_step=3), **settings)
    assert_same_answers(outcomes, expected)
    for key, outcome in outcomes.items():
        torch.testing.assert_close(setup.log.of(outcome), last_logits[key], atol=1e-4, rtol=0)

    encodings = []
    setup.model.multi_modal_projector.register_forward_hook(lambda *_: encodings.append(1))
    assert_same_answers(setup.answer([""] * 2, capacity=Capacity(6, 330, 512, kv_step=3), **settings), expected)
    assert len(encodings) > 1


def test_forked_rows_that_outgrow_the_memory_wait_for_another_batch(monkeypatch):
    setup, sizes = Setup("forked", "cpu"), []
    expected = setup.answer([""] * 2, max_new_tokens=40, **SAMPLING)
    longest = len(tiny_vlms.stock_inputs(setup.processor, CLIP, QUESTIONS[1])["input_ids"][0])
    monkeypatch.setattr(forked, "LIKELY_ANSWER", 2)
    monkeypatch.setattr(forked.ForkedEngine, "_tokens_that_fit", lambda *_: 6 * (longest + 5))
    setup.model.lm_head.register_forward_hook(lambda _, inputs, __: sizes.append(len(inputs[0])))

    assert setup.answer([""] * 2, max_new_tokens=40, **SAMPLING) == expected
    assert max(sizes) == 6 and len(sizes) > 2 * 40


@pytest.mark.parametrize("template_tells", [True, False])
def test_the_budget_is_told_once_after_the_last_question(template_tells):
    setup = Setup("packed", "cpu")
    if template_tells:
        note = "{% if loop.last %}{{ '\\n\\n{thinking token budget: %d}' % reasoning_budget }}{% endif %}"
        setup.processor.chat_template = tiny_omni.CHAT_TEMPLATE.replace("trim }}", "trim }}" + note)
    earlier = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi"}]
    prompt = setup.prompter("packed", **BUDGET).for_clips(CLIP).prompt(question_row(0, "Who? ", earlier))

    text = setup.processor.tokenizer.decode(prompt.request.tokens)
    assert text.endswith("Who?\n\n{thinking token budget: 4}<|im_end|>\n<|im_start|>assistant\n<think>\n")
    assert text.count("budget") == 1 and "budget" not in str(prompt.messages)


def test_a_budget_is_refused_where_no_thought_opens():
    setup = Setup("forked", "cpu")
    with pytest.raises(RefusedError, match="opens no thought; set reasoning: true"):
        setup.prompter("forked", reasoning_budget=4)
    setup.processor.chat_template = setup.processor.chat_template.removesuffix(SWITCH)
    with pytest.raises(RefusedError, match="opens no thought; remove it"):
        setup.prompter("forked", reasoning_budget=4)
    setup.processor.chat_template += "<think>\n"  # as in a model that always thinks
    assert setup.prompter("forked", reasoning_budget=4).thinking.thought(is_open=True).limit == 4

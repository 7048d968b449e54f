"""The planner against a toy model whose state is the list of tokens that it has read."""

from dataclasses import replace
from itertools import count

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from avlm.engine.choices import Choices
from avlm.engine.jobs import ClipJob, ListFeed, Request, Sampling, Thought
from avlm.engine.packed.planner import Capacity, Planner
from avlm.engine.packed.scheduler import Scheduler
from tests.support.engines import answer_all

MAX_NEW_TOKENS = 12
BLANK, OPENER, CLOSER = 1, 2, 3


def next_token(history, request):
    return hash((*map(int, history), request.sample)) % 7


def reading_after(history):
    return [-(hash((*map(int, history), place)) % 100) / 10 for place in range(4)]


class ToyRunner:
    device = torch.device("cpu")

    def __init__(self, capacity, failing_pass=None):
        self.capacity, self.failures = capacity, (number == failing_pass for number in count())
        self.states, self.keys, self.last = [None] * (capacity.slots + 1), [None] * capacity.kv_tokens, {}
        self.prompt_tokens_read, self.most_rows = 0, 0

    def read_weights(self):
        """It has none."""

    def copy(self, copies):
        keys, states = list(self.keys), list(self.states)
        for source, target, length in copies.keys:
            self.keys[target : target + length] = keys[source : source + length]
        for source, target in copies.slots:
            self.states[target] = states[source]

    def launch(self, plan):
        if next(self.failures):
            self.states = [None] * len(self.states)
            raise ValueError("once")
        self.copy(plan.moves)
        prompts = [(prefix, prefix.tokens, segment) for prefix, segment in plan.prefixes]
        prompts += [(row, row.suffix, segment) for row, segment in plan.suffixes]
        work = [(row, [self.last[row.slot]], segment) for row, segment in plan.steps]
        work += [(owner, list(tokens[part.offset :][: part.length]), part) for owner, tokens, part in prompts]
        assert len({segment.slot for *_, segment in work}) == len(work)
        work += [(row, [token], segment) for (row, segment), token in zip(plan.probes, plan.probe_tokens, strict=True)]
        assert sum(segment.length for *_, segment in prompts) <= self.capacity.pass_tokens
        self.prompt_tokens_read += sum(segment.length for *_, segment in prompts)
        self.most_rows = max(self.most_rows, len(plan.steps))

        for _, tokens, segment in work:  # as in the real model, all keys are written before any is read
            assert len(tokens) == segment.length > 0
            for place, token in enumerate(tokens, segment.kv_start + segment.offset):
                self.keys[place] = token
        seen = {}
        for owner, tokens, segment in work:
            state = (self.states[segment.source_slot] if segment.source_slot >= 0 else []) + tokens
            own = self.keys[segment.kv_start : segment.kv_start + segment.offset + segment.length]
            assert [self.keys[place] for place in segment.shared_kv] + own == state
            seen[owner] = self.states[segment.slot] = state
        self.copy(plan.forks)
        seen |= {row: seen[reader] for row, reader in plan.started.items()}
        self.last |= {row.slot: next_token(seen[row], row.request) for row in plan.sampled}
        chosen = [self.last[row.slot] for row in plan.sampled]
        readings = {row: reading_after(seen[row]) for row in plan.with_logits if row.draft.lacks_readings}
        return lambda: (chosen, readings)


def make_jobs(clips, max_new_tokens=MAX_NEW_TOKENS, samples=1, is_complete=lambda got: got[-1] == 0, **options):
    keys = count()

    def requests(prompt, media_end):
        first = Request(None, np.array(prompt), media_end, Sampling(max_new_tokens), is_complete, **options)
        return [replace(first, key=next(keys), sample=sample) for sample in range(samples)]

    return [ClipJob([r for text in texts for r in requests(media + text, len(media))], {}) for media, texts in clips]


def tokens(low, high):
    return st.lists(st.integers(1, 3), min_size=low, max_size=high)


def answer_alone(request):
    answer = []
    while not answer or not request.outcome_after(answer):
        answer.append(next_token([*request.tokens, *answer], request))
    return answer


def choice_logprobs_alone(request, answer):
    is_thinking = request.thought.is_open
    for place, token in enumerate(answer):
        if token in (OPENER, CLOSER):
            is_thinking = token == OPENER
        elif not is_thinking and token != BLANK:
            before = [*request.tokens, *answer[:place]]
            after = [reading_after([*before, bracket]) for bracket in request.choices.brackets]
            return request.choices.logprobs([reading_after(before), *after])
    return None


CHOICES = [
    None,
    Choices({"A": [4], "B": [5]}, brackets=[6, 7], blanks=frozenset([BLANK])),
    Choices({"A": [4], "B": [5, 8]}, brackets=[6], blanks=frozenset([BLANK])),
]


@settings(max_examples=300)
@given(
    st.lists(st.tuples(tokens(0, 20), st.lists(tokens(1, 9), min_size=1, max_size=6)), min_size=1, max_size=8),
    st.builds(Capacity, st.integers(1, 12), st.integers(20, 90), st.integers(1, 40), st.integers(1, 14)),
    st.integers(1, 4),
    st.sampled_from(CHOICES),
    st.booleans(),
    st.integers(0, 60),
)
def test_every_row_sees_its_own_history_under_any_capacity(clips, capacity, samples, choices, thinks, failing_pass):
    jobs = make_jobs(clips, samples=samples, choices=choices, thought=Thought(OPENER, CLOSER, thinks))
    outcomes = answer_all(Scheduler(ToyRunner(capacity, failing_pass)), jobs)

    for request in (request for job in jobs for request in job.requests):
        outcome, expected = outcomes[request.key], answer_alone(request)
        if outcome.error:
            assert "free memory holds" in outcome.error
            assert len(request.tokens) + len(expected) > capacity.kv_tokens
            continue
        assert outcome.tokens == expected
        assert outcome.choice_logprobs == (choices and choice_logprobs_alone(request, expected))


def test_a_high_limit_costs_no_rows_while_answers_are_short():
    runner = ToyRunner(Capacity(rows=40, kv_tokens=900, pass_tokens=900, kv_step=8))
    jobs = make_jobs([([1] * 30, [[2], [3]] * 10)] * 2, 20480, is_complete=lambda got: len(got) == 10)
    outcomes = answer_all(Scheduler(runner), jobs)
    assert {len(outcome.tokens) for outcome in outcomes.values()} == {10}
    assert (runner.most_rows, runner.prompt_tokens_read) == (40, 2 * (30 + 20))


def test_rows_that_outgrow_the_pool_together_are_computed_again():
    runner = ToyRunner(Capacity(rows=8, kv_tokens=150, pass_tokens=64, kv_step=4))
    jobs = make_jobs([([1] * 20, [[2], [3]] * 2)] * 2, 100, is_complete=lambda _: False)
    outcomes = answer_all(Scheduler(runner), jobs)
    assert runner.most_rows == 8 and runner.prompt_tokens_read > 2 * (20 + 4)
    assert all(outcomes[request.key].tokens == answer_alone(request) for job in jobs for request in job.requests)


def test_a_question_is_read_once_for_all_its_samples():
    runner = ToyRunner(Capacity(rows=34, kv_tokens=999, pass_tokens=50))
    answer_all(Scheduler(runner), make_jobs([([1] * 30, [[n] * 8 for n in range(20)])], samples=4))
    assert runner.prompt_tokens_read == 30 + 20 * 8


def test_a_long_sample_does_not_hold_up_the_next_questions():
    runner = ToyRunner(Capacity(rows=8, kv_tokens=999, pass_tokens=50))
    (job,) = make_jobs([([1], [[2], [3]])], 40, samples=8, is_complete=lambda _: True)
    first, *others = job.requests
    feed = ListFeed([ClipJob([replace(first, is_complete=lambda _: False), *others], {})])
    assert [outcome.key for outcome in Scheduler(runner).answer(feed)][-1] == first.key


def test_an_error_in_one_clips_prompt_lets_the_others_go_on_together_from_where_they_were():
    runner, steps = ToyRunner(Capacity(rows=6, kv_tokens=999, pass_tokens=6)), []
    jobs = make_jobs([([1], [[2], [3]]), ([2], [[2], [3]]), ([3] * 40 + [9], [[2]])], 30, is_complete=lambda _: False)

    def launch(plan, launch=runner.launch):
        if any(9 in prefix.tokens[: prefix.fed] for prefix, _ in plan.prefixes):
            raise ValueError("a bad clip")
        steps.append(len(plan.steps))
        return launch(plan)

    runner.launch = launch
    outcomes = answer_all(Scheduler(runner), jobs)
    assert "a bad clip" in outcomes[4].error
    assert all(outcomes[request.key].tokens == answer_alone(request) for job in jobs[:2] for request in job.requests)
    assert sum(steps) < 4 * 29 and len(steps) < 2 * 29


def test_a_clip_and_the_common_start_of_its_questions_are_read_once():
    runner = ToyRunner(Capacity(rows=2, kv_tokens=99, pass_tokens=9))
    answer_all(Scheduler(runner), make_jobs([([1] * 30, [[2, 2, 1], [2, 2, 2], [2, 2, 3, 3]])], 2))
    assert runner.prompt_tokens_read == 30 + 2 + (1 + 1 + 2)


def test_passes_even_out_when_rows_run_out_and_stay_full_when_they_do_not():
    def prompt_tokens_by_pass(rows):
        runner, sizes = ToyRunner(Capacity(rows, kv_tokens=9000, pass_tokens=320)), []
        launch = runner.launch

        def record(plan):
            sizes.append(sum(segment.length for _, segment in plan.prefixes + plan.suffixes))
            return launch(plan)

        runner.launch = record
        jobs = make_jobs([([1] * 70, [[2] * 9 + [n] for n in (1, 2, 3)])] * 150, max_new_tokens=8)
        never_ending = [[replace(request, is_complete=lambda _: False) for request in job.requests] for job in jobs]
        answer_all(Scheduler(runner), [ClipJob(requests, {}) for requests in never_ending])
        return sizes

    # 24 rows of 8 steps take about 80 prompt tokens a pass: in bursts, three full passes and six bare ones.
    settled = prompt_tokens_by_pass(rows=24)[50:-10]
    assert max(settled) <= 160 and settled.count(0) < len(settled) / 4
    assert min(prompt_tokens_by_pass(rows=200)[:-10]) > 200


def passes_of(capacity, clips, max_new_tokens):
    """The steps and the prompt tokens of each."""
    planner, sizes = Planner(capacity), []
    for job in make_jobs(clips, max_new_tokens):
        planner.add(job, {})
    while not planner.idle:
        plan = planner.plan(lambda: False)
        sizes.append((len(plan.steps), sum(segment.length for _, segment in plan.prefixes + plan.suffixes)))
        for row in (row for row in plan.sampled if row.sampled == max_new_tokens):
            planner.release(row)
    return sizes


def test_passes_fill_up_again_once_rows_are_to_spare():
    many_rows, long_clip = ([1], [[2]] * 40), ([1] * 9000, [[2]])
    sizes = [tokens for _, tokens in passes_of(Capacity(4, 9999, pass_tokens=160), [many_rows, long_clip], 3)]
    first_full = sizes.index(160)
    assert 40 in sizes[:first_full]


def test_steps_never_crowd_prompts_out():
    sizes = passes_of(Capacity(20, 9999, pass_tokens=4), [([1], [[2]] * 20)], 30)
    assert max(steps for steps, _ in sizes) == 20

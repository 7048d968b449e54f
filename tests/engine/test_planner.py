"""The planner against a toy model whose state is the list of tokens that it has read."""

from dataclasses import replace

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from avlm.engine.jobs import ClipJob, Request, Sampling
from avlm.engine.packed.planner import Capacity, Planner
from avlm.engine.packed.scheduler import Scheduler
from tests.support.engines import answer_all

MAX_NEW_TOKENS = 5


def next_token(history):
    return hash(tuple(map(int, history))) % 4


class ToyRunner:
    device = torch.device("cpu")

    def __init__(self, capacity):
        self.capacity = capacity
        self.states, self.keys, self.last = [None] * capacity.slots, [None] * capacity.kv_tokens, {}
        self.prompt_tokens_read = 0

    def read_weights(self):
        """It has none."""

    def launch(self, plan):
        prompts = [(prefix.tokens, segment) for prefix, segment in plan.prefixes]
        prompts += [(row.suffix, segment) for row, segment in plan.suffixes]
        work = [([self.last[row.slot]], segment) for row, segment in plan.steps]
        work += [(list(tokens[segment.offset :][: segment.length]), segment) for tokens, segment in prompts]
        assert sum(segment.length for _, segment in prompts) <= self.capacity.pass_tokens
        assert len({segment.slot for _, segment in work}) == len(work)
        self.prompt_tokens_read += sum(segment.length for _, segment in prompts)

        for tokens, segment in work:  # as in the real model, all keys are written before any is read
            assert len(tokens) == segment.length > 0
            for place, token in enumerate(tokens, segment.kv_start + segment.offset):
                self.keys[place] = token
        for tokens, segment in work:
            state = (self.states[segment.source_slot] if segment.source_slot >= 0 else []) + tokens
            own = self.keys[segment.kv_start : segment.kv_start + segment.offset + segment.length]
            assert [self.keys[place] for place in segment.shared_kv] + own == state
            self.states[segment.slot] = state
        self.last |= {row.slot: next_token(self.states[row.slot]) for row in plan.sampled}
        chosen = [self.last[row.slot] for row in plan.sampled]
        return type("Download", (), {"wait": staticmethod(lambda: [chosen, []])})


def make_jobs(clips, max_new_tokens=MAX_NEW_TOKENS):
    indices = iter(range(1000))
    return [
        ClipJob(
            [
                Request(
                    next(indices),
                    np.array(media + text),
                    len(media),
                    Sampling(max_new_tokens),
                    lambda got: got[-1] == 0,
                )
                for text in texts
            ],
            {},
        )
        for media, texts in clips
    ]


def tokens(low, high):
    return st.lists(st.integers(1, 3), min_size=low, max_size=high)


@given(
    st.lists(st.tuples(tokens(0, 20), st.lists(tokens(1, 9), min_size=1, max_size=6)), min_size=1, max_size=8),
    st.builds(Capacity, st.integers(1, 7), st.integers(20, 90), st.integers(1, 40)),
)
def test_every_row_sees_its_own_history_under_any_capacity(clips, capacity):
    jobs = make_jobs(clips)
    outcomes = answer_all(Scheduler(ToyRunner(capacity)), jobs)

    for request in (request for job in jobs for request in job.requests):
        if len(request.tokens) + MAX_NEW_TOKENS > capacity.kv_tokens:
            assert "free memory holds" in outcomes[request.key].error
            continue
        expected = []
        while len(expected) < MAX_NEW_TOKENS and expected[-1:] != [0]:
            expected.append(next_token([*request.tokens, *expected]))
        assert outcomes[request.key].tokens == expected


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
        planner.add(job)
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

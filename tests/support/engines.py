"""Drives an engine directly, and keeps the logits of every step."""

from collections import defaultdict
from dataclasses import replace

import torch

from avlm.engine.jobs import ClipJob, ListFeed
from avlm.engine.packed.planner import Capacity
from avlm.engine.packed.runner import PackedRunner
from avlm.engine.packed.scheduler import Scheduler
from avlm.engine.packed.sizing import Sizing
from avlm.engine.packed.stack import LayerStack
from avlm.engine.replica import Replica
from avlm.families.omni.prompts import OmniPrompter
from avlm.families.omni.towers import OmniEncoder
from tests.support.inputs import make_spec

ROOMY = Capacity(rows=16, kv_tokens=8192, pass_tokens=2048)


class LogitsLog:
    def __init__(self):
        self._steps = defaultdict(list)

    def __call__(self, index, logits):
        self._steps[index].append(logits.float().clone())

    def of(self, outcome):
        """The engine may have taken a step more than the answer needed."""
        return torch.stack(self._steps[outcome.key][: len(outcome.tokens)]).cpu()


def make_job(prompter, clip, rows, lengths=None, sampling=None):
    """`lengths` says after how many tokens each row's answer ends. `clip` may be None, or a list of them."""
    prompts = prompter.for_clips(*(clip if isinstance(clip, list) else filter(None, [clip])))
    requests = [replace(prompts.prompt(row).request, sampling=sampling or prompter.sampling) for row in rows]
    if lengths:
        requests = [
            replace(request, is_complete=lambda generated, length=length: len(generated) == length)
            for request, length in zip(requests, lengths, strict=True)
        ]
    return ClipJob(requests, prompts.media)


def answer_all(engine, jobs):
    outcomes = list(engine.answer(ListFeed(jobs)))
    assert outcomes
    assert sorted(outcome.key for outcome in outcomes) == sorted(r.key for job in jobs for r in job.requests)
    return {outcome.key: outcome for outcome in outcomes}


def omni_prompter(model, processor, raw_frames=True, **settings):
    return OmniPrompter(make_spec(**settings), model, processor, raw_frames)


def omni_encoder(model, prompter):
    encoder = OmniEncoder(model)
    encoder.see_as(prompter)
    return encoder


def hybrid_engine(model, prompter, capacity=ROOMY, observer=None):
    sizing = Sizing(capacity.rows, pass_tokens=capacity.pass_tokens, max_kv_tokens=capacity.kv_tokens)
    stack = LayerStack(model.language_model.model, Replica(), sizing)
    stack.capacity = replace(stack.capacity, kv_step=capacity.kv_step)
    return Scheduler(PackedRunner(model.language_model, stack, omni_encoder(model, prompter), observer))

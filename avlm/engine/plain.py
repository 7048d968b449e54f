"""One stock `generate` call an answer: the oracle and the baseline."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, cast

import torch
from transformers import GenerationMixin, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from avlm.engine.devices import as_model_inputs, inference
from avlm.engine.draft import Draft
from avlm.engine.jobs import NON_FINITE, ClipJob, Feed, LogitsObserver, Outcome, Request, Sampling, answer_singly
from avlm.engine.kernels.twins import gumbel_noise
from avlm.engine.sampler import random_state
from avlm.errors import RowError

Processor = Callable[[Any, Any], Any]  # from the tokens so far and the scores, to new scores


class PlainEngine:
    """The engine that leaves everything to transformers, except its random numbers."""

    description = "plain: one generate call a row"

    def __init__(self, model: Any, observer: LogitsObserver | None = None) -> None:
        self._model, self._observer = model, observer

    def answer(self, feed: Feed) -> Iterator[Outcome]:
        return answer_singly(feed, self._answer)

    def _inputs(self, request: Request, job: ClipJob) -> dict[str, Any]:
        prompt = torch.from_numpy(request.tokens)[None]
        inputs = {"input_ids": prompt, "attention_mask": torch.ones_like(prompt), **request.token_inputs, **job.media}
        return as_model_inputs(inputs, self._model)

    @inference()
    def _answer(self, request: Request, job: ClipJob) -> Outcome:
        draft = Draft(request)
        observed = {"output_logits": True, "return_dict_in_generate": True} if self._observer else {}
        result = self._generate(draft, job, [_require_finite, *_drawing(draft), _forcing(draft)], **observed)
        if self._observer:
            for logits in result.logits:
                self._observer(request.key, logits[0])
        draft.ending = draft.ending or Outcome(request.key, draft.tokens, "stop")
        if draft.awaits_readings:
            self._read_choices(draft, job)
        outcome = draft.outcome
        assert outcome
        return outcome

    def _read_choices(self, draft: Draft, job: ClipJob) -> None:
        """`generate` can't fork, so it goes over the answer's start again for each bracket."""
        assert draft.request.choices
        before = draft.tokens[: draft.start]
        draft.read_logits(self._logits_after(before, draft.request, job))
        for bracket in draft.request.choices.brackets:
            draft.read_logits(self._logits_after([*before, bracket], draft.request, job))

    def _logits_after(self, script: list[int], request: Request, job: ClipJob) -> torch.Tensor:
        again = Draft(replace(request, sampling=Sampling(len(script) + 1), script=script, is_complete=lambda _: False))
        latest: list[torch.Tensor] = []

        def keep(module: object, inputs: object, output: Any) -> None:
            latest[:] = output.logits[:, -1]

        # Scores have been through the generation config's options, and `output_logits` would keep every step's.
        # Remote code may leave generating to its language model.
        with ExitStack() as hooks:
            for module in self._model.modules():
                if isinstance(module, GenerationMixin):
                    hooks.enter_context(cast(torch.nn.Module, module).register_forward_hook(keep))
            self._generate(again, job, [_forcing(again)])
        if not again.ending:
            raise RowError("the generation config ended the answer before choice_probs could be read")
        return latest[0]

    def _generate(self, draft: Draft, job: ClipJob, processors: list[Processor], **options: bool) -> Any:
        def note_token(sequences: torch.Tensor, scores: object, **_: object) -> torch.Tensor:
            draft.add(int(sequences[0, -1]))
            return torch.tensor([draft.ending is not None], device=sequences.device)

        sampling = draft.request.sampling
        return self._model.generate(
            **self._inputs(draft.request, job),
            do_sample=False,  # with `_drawing`'s noise, the highest score is a sample
            num_beams=1,
            stop_strings=None,  # `is_complete` looks for them
            max_new_tokens=sampling.max_new_tokens,
            repetition_penalty=sampling.repetition_penalty,
            no_repeat_ngram_size=sampling.no_repeat_ngram_size,
            logits_processor=processors,
            stopping_criteria=[note_token],
            **options,
        )


def _require_finite(sequences: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
    if not scores.max().isfinite():
        raise RowError(NON_FINITE)
    return scores


def _drawing(draft: Draft) -> list[Processor]:
    sampling = draft.request.sampling
    if not sampling.temperature:
        return []

    def add_noise(sequences: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        state = sequences.new_tensor([random_state(draft.request, len(draft.tokens))])
        return scores + gumbel_noise(state, scores.shape[1])

    filters: list[Processor] = [TopKLogitsWarper(sampling.top_k)] if sampling.top_k else []
    if sampling.top_p < 1:
        filters.append(TopPLogitsWarper(sampling.top_p))
    return [TemperatureLogitsWarper(float(sampling.temperature)), *filters, add_noise]


def _forcing(draft: Draft) -> Processor:
    """Follows the script, and shuts the thought."""
    script, thought = draft.request.script, draft.request.thought

    def force(sequences: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        step = len(draft.tokens)
        if step < len(script):
            return _only(script[step], scores)
        if thought and (token := thought.shutting_token(step)) is not None:
            return scores if thought.closer in draft.tokens[: thought.limit] else _only(token, scores)
        return scores

    return force


def _only(token: int, scores: torch.Tensor) -> torch.Tensor:
    forced = torch.full_like(scores, -torch.inf)
    forced[0, token] = 0
    return forced

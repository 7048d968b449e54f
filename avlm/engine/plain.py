"""One stock `generate` call a row: the oracle and the baseline."""

from collections.abc import Iterator
from typing import Any

import torch

from avlm.engine.devices import as_model_inputs, inference
from avlm.engine.jobs import NON_FINITE, ClipJob, Feed, LogitsObserver, Outcome, Request, answer_singly
from avlm.errors import RowError


class PlainEngine:
    """The engine that leaves everything to transformers."""

    description = "plain: one generate call a row"

    def __init__(self, model: Any, observer: LogitsObserver | None = None) -> None:
        self._model, self._observer = model, observer

    def answer(self, feed: Feed) -> Iterator[Outcome]:
        return answer_singly(feed, self._generate)

    def _inputs(self, request: Request, job: ClipJob) -> dict[str, Any]:
        prompt = torch.from_numpy(request.tokens)[None]
        inputs = {"input_ids": prompt, "attention_mask": torch.ones_like(prompt), **request.token_inputs, **job.media}
        return as_model_inputs(inputs, self._model)

    @inference()
    def _generate(self, request: Request, job: ClipJob) -> Outcome:
        generated: list[int] = []

        def note_token(sequences: torch.Tensor, scores: object, **_: object) -> torch.Tensor:
            generated.append(int(sequences[0, -1]))
            return torch.tensor([request.is_complete(generated)], device=sequences.device)

        def follow_script(sequences: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            if len(generated) < len(request.script):
                scores = torch.full_like(scores, -torch.inf)
                scores[0, request.script[len(generated)]] = 0
            return scores

        result = self._model.generate(
            **self._inputs(request, job),
            do_sample=False,
            num_beams=1,
            stop_strings=None,  # `is_complete` looks for them
            max_new_tokens=request.sampling.max_new_tokens,
            repetition_penalty=request.sampling.repetition_penalty,
            no_repeat_ngram_size=request.sampling.no_repeat_ngram_size,
            logits_processor=[_require_finite, follow_script],
            stopping_criteria=[note_token],
            **({"output_logits": True, "return_dict_in_generate": True} if self._observer else {}),
        )
        if self._observer:
            for logits in result.logits:
                self._observer(request.key, logits[0])
        return request.outcome_after(generated) or Outcome(request.key, generated, "stop")


def _require_finite(sequences: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
    if not scores.max().isfinite():
        raise RowError(NON_FINITE)
    return scores

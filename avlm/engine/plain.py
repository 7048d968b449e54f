"""One stock `generate` call a row: the oracle and the baseline."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from avlm.engine.devices import as_model_inputs, breaks_the_device, inference
from avlm.engine.jobs import NON_FINITE, Decoding, Feed, LogitsObserver, Outcome, Request, finish_reason
from avlm.errors import RowError, describe


class PlainEngine:
    description = "plain: one generate call a row"

    def __init__(self, model: Any, decoding: Decoding, observer: LogitsObserver | None = None) -> None:
        self._model = model
        self._decoding = decoding
        self._observer = observer

    def answer(self, feed: Feed) -> Iterator[Outcome]:
        while job := feed.take(wait=True):
            for request in job.requests:
                try:
                    outcome = self._generate(request, job.media)
                except Exception as error:
                    if breaks_the_device(error):
                        raise
                    outcome = Outcome(request.index, error=describe(error))
                yield outcome

    @inference()
    def _generate(self, request: Request, media: Mapping[str, torch.Tensor]) -> Outcome:
        prompt = torch.from_numpy(request.tokens)[None]
        inputs = {"input_ids": prompt, "attention_mask": torch.ones_like(prompt), **request.token_inputs, **media}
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
            **as_model_inputs(inputs, self._model),
            do_sample=False,
            num_beams=1,
            stop_strings=None,  # `is_complete` looks for them
            max_new_tokens=self._decoding.max_new_tokens,
            repetition_penalty=self._decoding.repetition_penalty,
            no_repeat_ngram_size=self._decoding.no_repeat_ngram_size,
            logits_processor=[_require_finite, follow_script],
            stopping_criteria=[note_token],
            **({"output_logits": True, "return_dict_in_generate": True} if self._observer else {}),
        )
        if self._observer:
            for logits in result.logits:
                self._observer(request.index, logits[0])
        return Outcome(request.index, generated, finish_reason(request, generated, self._decoding) or "stop")


def _require_finite(sequences: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
    if not scores.max().isfinite():
        raise RowError(NON_FINITE)
    return scores

"""Gathers the outcomes of a row's samples into its record."""

from collections.abc import Sequence
from dataclasses import replace

from avlm.data.rows import Row
from avlm.engine.jobs import Key, Outcome, Request
from avlm.families.prompter import Prompter
from avlm.runs.records import Answer, Record, Shown, make_record


class AskedRow:
    """A row that an engine is answering, once for each sample."""

    def __init__(self, row: Row, shown: Shown, request: Request, samples: int) -> None:
        self._row, self._shown = row, shown
        self.requests = [replace(request, key=(row.index, sample), sample=sample) for sample in range(samples)]
        self._outcomes: dict[Key, Outcome] = {}

    def add(self, outcome: Outcome) -> bool:
        """Whether it was the last."""
        self._outcomes[outcome.key] = outcome
        return len(self._outcomes) == len(self.requests)

    def record(self, prompter: Prompter) -> Record:
        outcomes = [self._outcomes[request.key] for request in self.requests]
        if errors := [outcome.error for outcome in outcomes if outcome.error is not None]:
            return make_record(self._row, self._shown, error=errors[0])
        return make_record(self._row, self._shown, *(self._answer(outcome, prompter) for outcome in outcomes))

    def _answer(self, outcome: Outcome, prompter: Prompter) -> Answer:
        tokens, began_thinking = outcome.tokens, self._shown.opens_thought
        answer = Answer(prompter.text(tokens), outcome.finish_reason, len(tokens), began_thinking)
        return answer._replace(thought=self._thought_in(tokens), choice_logprobs=outcome.choice_logprobs)

    def _thought_in(self, tokens: Sequence[int]) -> tuple[int, bool] | None:
        thought = self.requests[0].thought
        if not thought or not (thought.is_open or thought.opener in tokens):
            return None
        inside = tokens if thought.is_open else tokens[tokens.index(thought.opener) + 1 :]
        if thought.closer not in inside:
            return len(inside), False
        length = inside.index(thought.closer)
        return length, 0 < thought.limit == length

"""A model's thinking: its switch, its marks, and its budget."""

from dataclasses import replace
from typing import Any

from avlm.config.spec import ModelSpec
from avlm.data.rows import Row
from avlm.data.turns import Turn
from avlm.engine.jobs import Thought
from avlm.errors import RefusedError, RowError

OPENER, CLOSER = "<think>", "</think>"


def opens_thought(rendered: str) -> bool:
    """Only the prompt's end tells: `/think` in a turn overrides the template's switch, and some have no switch."""
    return rendered.rstrip().endswith(OPENER)


class Thinking:
    """How one run's settings reach the chat template and the engine."""

    def __init__(self, spec: ModelSpec, processor: Any) -> None:
        self._spec, self._budget = spec, spec.sampling.reasoning_budget
        template, tokenizer = str(processor.chat_template), processor.tokenizer
        self.template_options: dict[str, object] = {}
        if "enable_thinking" in template:
            self.template_options["enable_thinking"] = spec.view.reasoning
        elif spec.view.reasoning:
            spec.refuse_new_run(f"{spec.cite('reasoning')}, but the chat template has no thinking switch")
        marks = [tokenizer.encode(mark, add_special_tokens=False) for mark in (OPENER, CLOSER)]
        self._closed = Thought(marks[0][0], marks[1][0], is_open=False) if all(len(m) == 1 for m in marks) else None
        self._open = self._closed and replace(self._closed, is_open=True)
        if not self._budget:
            return
        if "reasoning_budget" in template:
            self.template_options["reasoning_budget"] = self._budget
        self._require_a_thought(processor)
        if not self._open:
            raise RefusedError(f"{spec.cite('reasoning_budget')}, but the tokenizer has no token for {CLOSER}")
        closing = (self._open.closer, *tokenizer.encode("\n\n", add_special_tokens=False))
        self._open = replace(self._open, limit=self._budget + spec.sampling.reasoning_grace, closing=closing)

    def _require_a_thought(self, processor: Any) -> None:
        chat = [{"role": "user", "content": "?"}]
        if not opens_thought(processor.apply_chat_template(chat, add_generation_prompt=True, **self.template_options)):
            has_switch = self.template_options.get("enable_thinking") is False
            mend = "set reasoning: true, or remove it" if has_switch else "remove it"
            raise RefusedError(f"{self._spec.cite('reasoning_budget')}, but the chat template opens no thought; {mend}")

    def told(self, row: Row) -> Row:
        """With the budget after the question, as Nemotron's template puts it, unless the template does that itself."""
        if not self._budget or "reasoning_budget" in self.template_options:
            return row
        *earlier, (role, parts) = row.turns
        before, text = (parts[:-1], parts[-1]) if isinstance(parts[-1], str) else (parts, "")
        question = Turn(role, (*before, f"{str(text).rstrip()}\n\n{{thinking token budget: {self._budget}}}"))
        return replace(row, turns=(*earlier, question))

    def thought(self, is_open: bool) -> Thought | None:
        if is_open and not self._open and self._spec.sampling.choice_probs:
            raise RowError(f"choice_probs are read after the thought, and the tokenizer has no token for {CLOSER}")
        return self._open if is_open else self._closed

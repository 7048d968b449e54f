"""The rows that the page's browser lists: each question once, with every run's answer to it."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from avlm.evals.choices.grading import Standing
from avlm.evals.comparison.answers import MAX_SAMPLE_TEXT, MAX_TEXT, UNGRADED, Answer, shortened
from avlm.evals.comparison.gather import Comparison
from avlm.evals.footage import describe_medium
from avlm.evals.record import Question
from avlm.runs.records import OPEN_ENDED

MAX_CHARACTERS = 50_000_000  # of all texts together; a browser must unpack and search them
_TEXT_LIMITS = (MAX_TEXT, 2000, 1000, 500, 200, 100, 40)
MAX_SAMPLE_CHARACTERS = 10_000_000  # apart, so that samples never shorten the replies that are scored
_SAMPLE_LIMITS = (MAX_SAMPLE_TEXT, 200, 100, 40)


class AnswerTable:
    """Every distinct answer, and which of them each run gave to each row."""

    def __init__(self, comparison: Comparison) -> None:
        self._comparison, self._questions = comparison, comparison.rows.questions
        numbers: dict[Answer, int] = {}
        self.given = np.zeros((len(comparison.runs), len(self._questions)), np.int32)  # from 1; 0 is no answer
        for given, run in zip(self.given, comparison.runs, strict=True):
            given[comparison.rows.of[run]] = [numbers.setdefault(answer, len(numbers) + 1) for answer in run.answers]
        self.answers = list(numbers)
        self.runs_disagree = self._disagreements()
        self.text_limit = self._text_limit()
        self.sample_limit = self._sample_limit()

    def interest(self) -> list[int]:
        """By row, how much its frames deserve a place."""
        is_wrong = self._by_run_and_row([answer.outcome == Standing.WRONG for answer in self.answers])
        return (3 * self.runs_disagree + is_wrong.any(axis=0)).tolist()

    def as_json(self, line_of_cause: Mapping[str, str]) -> dict[str, Any]:
        causes = {line: number for number, line in enumerate(dict.fromkeys(line_of_cause.values()))}
        runs = {run: number for number, run in enumerate(self._comparison.runs)}

        def cut(text: str) -> str:
            return text if self.text_limit == MAX_TEXT else shortened(text, self.text_limit)

        return {
            "runs": [run.name for run in runs],
            "sets": [
                {
                    "name": found.name,
                    "runs": [runs[run] for run in found.runs],
                    "labels": list(map(found.label, found.runs)),
                }
                for found in self._comparison.sets
            ],
            "causes": list(causes),
            "rows": [
                [
                    row.label,
                    row.groups["class"],
                    row.kind,
                    _what_is_shown(row),
                    shortened(row.question),
                    shortened(row.truth),
                    flag,
                ]
                for row, flag in zip(self._questions, self.runs_disagree.tolist(), strict=True)
            ],
            "answers": [
                [outcome, reading, true_letter, cut(text), cut(remark), [causes[line_of_cause[cause]] for cause in own]]
                for outcome, text, _, reading, true_letter, remark, own, *_ in self.answers
            ],
            "extras": {
                number: self._extras(answer)
                for number, answer in enumerate(self.answers)
                if answer.belief or answer.samples
            },
            "given": self.given.tolist(),
        }

    def _extras(self, answer: Answer) -> dict[str, Any]:
        extras: dict[str, Any] = {}
        if belief := answer.belief:
            extras["options"] = {letter: round(probability, 3) for letter, probability in belief.options}
            extras |= {"likeliest": belief.likeliest, "mass": round(belief.mass, 3)}
            if answer.is_confidently_wrong:
                extras["wrongAt"] = round(belief.probability, 6)
        if answer.samples:
            alike = Counter((letter, self._sample_text(text)) for letter, text in answer.samples)
            extras |= {"samples": [[*sample, times] for sample, times in alike.items()], "vote": answer.vote}
        return extras

    def _sample_text(self, text: str) -> str:
        half = self.sample_limit // 2
        if len(text) <= self.sample_limit or self.sample_limit == MAX_SAMPLE_TEXT:
            return text
        return f"{text[:half]}…{text[len(text) - half :]}"

    def _sample_limit(self) -> int:
        """0 leaves only their letters."""
        sizes = np.array([len(text) for answer in self.answers for _, text in set(answer.samples)])
        return next((limit for limit in _SAMPLE_LIMITS if sizes.clip(max=limit).sum() <= MAX_SAMPLE_CHARACTERS), 0)

    def _by_run_and_row(self, by_answer: list[bool] | list[int]) -> np.ndarray:
        return np.array([0, *by_answer], np.int8)[self.given]

    def _disagreements(self) -> np.ndarray:
        """On being right or, unless the row is open-ended, on the option that they chose."""
        is_graded = self._by_run_and_row([answer.outcome != UNGRADED for answer in self.answers]) > 0

        def differ(by_answer: list[bool] | list[int]) -> np.ndarray:
            values = self._by_run_and_row(by_answer)
            return values.max(axis=0, initial=0, where=is_graded) > values.min(axis=0, initial=127, where=is_graded)

        has_options = np.array([question.kind != OPEN_ENDED for question in self._questions])
        letters = differ([ord(answer.reading[:1] or " ") % 128 for answer in self.answers])
        return differ([answer.outcome == Standing.RIGHT for answer in self.answers]) | (letters & has_options)

    def _text_limit(self) -> int:
        sizes = np.array([len(text) for answer in self.answers for text in (answer.text, answer.remark)])
        return next(
            (limit for limit in _TEXT_LIMITS if sizes.clip(max=limit).sum() <= MAX_CHARACTERS), _TEXT_LIMITS[-1]
        )


def _what_is_shown(row: Question) -> str | None:
    if row.clip and len(row.media) == 1 and not row.media[0].frames:
        return describe_medium(row.media[0]._replace(path=row.clip))  # as the eval file spells it
    return "; ".join(map(describe_medium, row.media)) or row.clip

"""The tokens with which a model may write an option's letter."""

import re
from collections import defaultdict
from functools import lru_cache
from typing import Any

from avlm.data.options import options_as_written
from avlm.data.rows import Row
from avlm.engine.choices import Choices

# A tokenizer may join a letter to the space, the bracket or the stars before it, and to the mark after it.
_LETTER = re.compile(r"[\s(\[*]*([A-Za-z])[\s)\].:,*]*")
_BRACKETS = ("(", " (")


class Letters:
    """What a vocabulary has of letters, opening brackets and white space."""

    def __init__(self, tokenizer: Any, vocabulary: int) -> None:
        ids = [[token] for token in range(min(len(tokenizer), vocabulary))]
        texts = tokenizer.batch_decode(ids, clean_up_tokenization_spaces=False)
        self._brackets = [token for token, text in enumerate(texts) if text in _BRACKETS]
        self._blanks = frozenset(token for token, text in enumerate(texts) if not text.strip())
        self._tokens: defaultdict[str, list[int]] = defaultdict(list)
        for token, text in enumerate(texts):
            if match := _LETTER.fullmatch(text):
                self._tokens[match[1]].append(token)

    def choices(self, row: Row) -> Choices | None:
        """A small letter counts only if the question lists it so: `a` is a word too."""
        letters = {
            letter.upper(): [token for case in sorted({letter, letter.upper()}) for token in self._tokens[case]]
            for letter in options_as_written(row.turns[-1].content())
        }
        return Choices(letters, self._brackets, self._blanks) if letters else None


letters_of = lru_cache(maxsize=4)(Letters)  # a sweep's runs share their tokenizer

"""What a record may hold besides its prediction: more samples, options' probabilities and the lengths of thoughts."""

from collections.abc import Iterable
from math import fsum
from statistics import fmean, median
from typing import Annotated, Any, Self

from pydantic import BaseModel, Field, NonNegativeInt, ValidationError, model_validator

from avlm.errors import RefusedError

_ROUNDING = 0.01  # a script may have kept only a few digits
_Letter = Annotated[str, Field(pattern="^[A-Z]$")]
_Probability = Annotated[float, Field(ge=0, le=1 + _ROUNDING, allow_inf_nan=False)]


class _Measured(BaseModel, strict=True):
    """The fields that a record and each of its samples may have."""

    thinking_tokens: NonNegativeInt | None = None
    thought_shut: bool | None = None
    choice_probs: dict[_Letter, _Probability] | None = None
    choice_mass: _Probability | None = None

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if self.choice_probs is not None and abs((total := fsum(self.choice_probs.values())) - 1) > _ROUNDING:
            raise ValueError(f"choice_probs sum to {total:g}, not 1")
        if (self.choice_probs is None) != (self.choice_mass is None):
            raise ValueError("only one of choice_probs and choice_mass has a value")
        if (self.thinking_tokens is None) != (self.thought_shut is None):
            raise ValueError("only one of thinking_tokens and thought_shut has a value")
        return self


class _Sample(_Measured):
    prediction: str
    finish_reason: str | None = None


class _Record(_Measured):
    samples: Annotated[list[_Sample], Field(min_length=1)] | None = None


_FIELDS = frozenset(_Record.model_fields)


def require_valid_samples(record: dict[str, Any], where: str) -> None:
    if _FIELDS.isdisjoint(record):
        return
    try:
        _Record.model_validate(record)
    except ValidationError as error:
        first = error.errors()[0]
        field = ".".join(str(part) for part in first["loc"] if part != "[key]")
        cause = first["msg"].removeprefix("Value error, ").replace(" or instance of _Sample", "")
        problem = f"{field}: {cause}" if field else cause
        raise RefusedError(f"{where}: {problem}; mend the record, or answer the row again") from None


def samples_of(record: dict[str, Any]) -> list[dict[str, Any]]:
    """A record without `samples` is its own only one."""
    return record.get("samples") or [record]


def tally_thoughts(records: Iterable[dict[str, Any]]) -> dict[str, Any] | None:
    samples = (sample for record in records for sample in samples_of(record))
    thoughts = [sample for sample in samples if sample.get("thinking_tokens") is not None]
    if not thoughts:
        return None
    lengths = [thought["thinking_tokens"] for thought in thoughts]
    return {
        "num_thoughts": len(thoughts),
        "num_shut": sum(thought["thought_shut"] for thought in thoughts),
        "mean_tokens": fmean(lengths),
        "median_tokens": median(lengths),
        "max_tokens": max(lengths),
    }

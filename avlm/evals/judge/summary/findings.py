"""What the judge is asked to reply for a summary, and how that is read."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, StringConstraints, TypeAdapter

from avlm.evals.judge.verdict import Cause, Failure, read_object

_FINDING = {
    "kind": {"type": "string", "enum": ["failure", "doubt"]},
    "title": {"type": "string"},
    "explanation": {"type": "string"},
    "rows": {"type": "array", "items": {"type": "string"}},
}


def _object_of(properties: dict[str, Any]) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


REPORT_SCHEMA = _object_of({"findings": {"type": "array", "items": _object_of(_FINDING)}})


def reference(number: object) -> str:
    """A row's name for the model, since ids may repeat or be null. Models also write R7 as 7 or r7."""
    return "R" + str(number).strip().upper().removeprefix("R")


def _encodable(text: Any) -> Any:
    """JSON can spell half of a character, which UTF-8 can't."""
    return text.encode(errors="replace").decode().strip() if isinstance(text, str) else text


_Text = Annotated[str, StringConstraints(min_length=1), BeforeValidator(_encodable)]


class Finding(BaseModel):
    """A pattern that the judge saw, and the rows that show it."""

    kind: Annotated[Literal["failure", "doubt"], BeforeValidator(lambda kind: str(kind).strip().lower())]
    title: _Text
    explanation: _Text
    rows: list[Annotated[str, BeforeValidator(lambda row: _encodable(reference(row)))]]


_FINDINGS = TypeAdapter(list[Finding])


@dataclass(frozen=True)
class Report:
    """The findings of one reply. It may rightly have none."""

    findings: list[Finding]
    reply: str


def read_report(reply: str) -> Report | Failure:
    if isinstance(fields := read_object(reply), Failure):
        return fields
    try:
        return Report(_FINDINGS.validate_python(fields.get("findings")), reply)
    except ValueError:
        return Failure(Cause.UNREADABLE_REPLY, "the judge's reply has no list of findings in the form asked for", reply)

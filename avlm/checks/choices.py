"""Whether the rows give `choice_probs` any options to weigh."""

from typing import NamedTuple

from avlm.config.spec import RunSpec
from avlm.console import warn
from avlm.data.dataset import Dataset
from avlm.data.options import read_options
from avlm.errors import count, list_names
from avlm.runs.records import is_multiple_choice


class ChoiceRows(NamedTuple):
    """What was found of a file's multiple-choice rows."""

    has_any: bool
    unreadable: list[int]  # the lines of those that list no options
    is_whole: bool  # every row was read


def find_choices(dataset: Dataset, enough_rows: int | None) -> ChoiceRows:
    """Reads past `enough_rows` only in search of a first multiple-choice row."""
    has_any, unreadable = False, list[int]()
    for index in range(len(dataset)):
        if has_any and enough_rows is not None and index >= enough_rows:
            return ChoiceRows(has_any, unreadable, is_whole=False)
        row = dataset.row(index)
        if is_multiple_choice(row):
            has_any = True
            if not row.problem and not read_options(row.turns[-1].content()):
                unreadable.append(dataset.line(index))
    return ChoiceRows(has_any, unreadable, is_whole=True)


def warn_of_unreadable(spec: RunSpec, choices: ChoiceRows) -> None:
    if choices.unreadable:
        rows = ("" if choices.is_whole else "at least ") + count(len(choices.unreadable), "multiple-choice row")
        lines = list_names([f"line {line}" for line in choices.unreadable], 3)
        warn(
            f"{spec.cite('choice_probs')}, but no options can be read in {rows} ({lines}), whose choice_probs will "
            "be null. List them in the question, as in `(A) in` and `(B) out`"
        )


def explain_no_choices(spec: RunSpec) -> str:
    return (
        f"{spec.cite('choice_probs')} has no effect, as no row that is asked of {spec.data.data_path} has "
        "evaluation_type mcq. Give the multiple-choice rows that type, or remove choice_probs"
    )

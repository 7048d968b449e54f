import pytest

from avlm.runs.records import clean_evaluation_type


@pytest.mark.parametrize("typed", ["mcq", "MCQ", "mcq ", " Mcq\n", "Multiple choice", "multiple_choice"])
def test_spellings_of_mcq(typed):
    assert clean_evaluation_type(typed) == "mcq"


@pytest.mark.parametrize("typed", ["open_ended", "Open-Ended", "open ended", "OPEN_ENDED ", "OpenEnded"])
def test_spellings_of_open_ended(typed):
    assert clean_evaluation_type(typed) == "open_ended"


@pytest.mark.parametrize("other", [None, "", "Caption ", "mcq2", 3, ["mcq"]])
def test_anything_else_stays_as_it_is(other):
    assert clean_evaluation_type(other) == other

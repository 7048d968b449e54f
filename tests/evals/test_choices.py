"""How replies are spelt, and what a careful reader takes them for."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from avlm.data.rows import parse_row
from avlm.evals.mcq.choices import read_choice, read_strictly
from avlm.evals.mcq.options import read_options
from tests.support.inputs import read_rows

OPTIONS = {"A": "A forehand winner", "B": "2 shots", "C": "Not sure: player A or B faulted", "D": "red"}
MEANS_B = [
    # Bare or decorated
    "B", "b", "B.", "B)", "(B)", "(b)", "(B).", "[B]", "**B**", "**(B)**", "*B*", "`B`", '"B"', "'B'", "$B$", "( B )",
    "\uff22", "\uff08B\uff09", "### B", "- B", "Option B", "option (b)", r"\boxed{B}", r"$\boxed{\text{B}}$",
    "<answer>B</answer>", '{"answer": "B"}', '```json\n{"answer": "B", "why": "a rally"}\n```',
    # With its option, or a reason
    "(B) 2 shots", "(B)2 shots", "B. 2 shots", "B: 2 shots", "B - 2 shots", "B 2 shots", "B.2 shots", "B (2 shots)",
    "**(B) 2 shots**", "(B) two of them", "B, since a player fell", "B because I counted", "B\n\nA rally follows.",
    "B is correct.", "Option B is the best answer", "(B) 2 shots. (A) is wrong.", "B. A player hit it twice.",
    "(B) 2 shots, not (A)", "(B) A player hit it, and it is a short rally.", "(B) is correct; (A) is not.",
    "(B) 2 shots\n\nWhy not the others:\n(A) no winner was hit\n(D) nothing is red", "(B) wrong foot",
    # Stated
    "Answer: B", "answer: b", "Answer: (B)", "Answer: Answer: B", "**Answer:** B", "Answer:\nB", "Answer - B",
    "The answer is B.", "The answer is: B", "The correct answer is (B) 2 shots.", "Answer looks like B",
    "The correct option is B", "The answer is option B", "The answer is most likely B.", "I choose B.", "I'd go with B",
    "I think it's B.", "The answer is B given the count.", "The answer is 2 shots.", "Answer: 2 shots",
    r"The area is \boxed{A = x^2}. **Answer: B**", "A player serves. The answer is B.",
    "The ball was not returned, so the answer is B.", "It is not A. The answer is B.", "The answer is B, not A.",
    "By my count the answer is B", "The rally had **(B) 2 shots**.", "Sure! B.", "Assistant: B",
    "The answer is B 2 shots", "B\u3002",
    "The answer is A. Wait, no. Final answer: B", "(A) is wrong. (B) is correct.", "I count two, so (B).",
    "(A) A forehand winner\n(B) 2 shots\n(D) red\nAnswer: B", "I counted the shots.\n\nB", "I count two.\n(B) 2 shots",
    "My pick is B", "Probably B", "This corresponds to option B.", "There is no doubt the answer is B.",
    "It does not clear the net and the answer is B.", "B<|im_end|>", "B</s>", "<b>B</b>", "→ B",
    "B. Actually, it is short.",
    # Beside a letter that isn't the choice
    "The answer is B. The second best answer is A.", "The answer is B. The least likely answer is D.",
    "The answer is B. Option A is the best answer only if it was in.", "B. (A) would be correct if it was in.",
    "At first I thought the answer was A, but it is out, so B.", '{"answer": "B", "why": "some say the answer is A"}',
    "Answer: B\n\nQuestion: Who served?\n(A) x\n(B) y\nAnswer: A", "I repeat it.\nQuestion: How many?\nAnswer: B",
    'Like {"answer": "A"}? Then: {"answer": "B"}', '{"answer": "A"} Wait, no. Final answer: B',
    # Wholly the option's text
    "2 shots", "2 Shots.", "**2 shots**",
]  # fmt: skip
MEANS_NOTHING = [
    # Ordinary words
    "", "A player wins the point.", "I think the server won", "I", "Because of the wind", "A.J. Smith won",
    "The answer is a long rally.", "Answer: A long rally", "B's serve", "Plan B", "e.g. a lob", "f(A) = 2", "X",
    "The player in lane B. He won.", "It is a winner", "12 shots", "2 shots or so, in red", "C-shaped swing",
    "Player (A) serves first.", "It was won by player (A).", "A (very) long rally.", "The answer is a (forced) error",
    "It's a, uh, long rally", "Answer with a letter, e.g. (A).",
    # Undecided, or denied
    "A or C", "(A) or (C)", "A/B", "A, B", "A and B", "(A), (B)", "Either A or B", "The answer is A or B.",
    "(B) 2 shots or (D) red", "Answer: B, or maybe D", "Maybe the answer is B", "Is it B?", "B?", "Not A", "not (B)",
    "The answer is not B.", "I don't think the answer is B.", "(A) is wrong.", "Option A is incorrect",
    "If it landed in, the answer is B.", "(A) A forehand winner\n(B) 2 shots\n(D) red", "A\nB", "A. lob\nB. smash",
    "I can't tell from the clip.", "It could be (A), or it could be (B).", "Both (A) and (B) is correct",
    "(A) is tempting, but (B) fits better", "(A) would need a winner. (B) would need a return.",
    "It lies between (A) and (B).", "The player's name is B",
    "We can eliminate option (A).", "(A) can be ruled out.", "Anything but (A).", "It is unlikely to be (A).", "A - B",
    "All are plausible except (D).", "The answer is A, but it could also be B.", '{"answer": "A or B"}',
    "Choose the best answer:\n(A) A forehand winner\n(B) 2 shots", "Initially I thought the answer is A. It is out.",
    # Taken back
    "A. No wait, B.", "(A) Sorry, I meant (B).", "The answer is A. Correction: B.", "A.\nActually, it is out: (B).",
    # Unfinished
    "The answer is B. Wait, let me look again", "The answer is",
]  # fmt: skip


@pytest.mark.parametrize(("replies", "letter"), [(MEANS_B, "B"), (MEANS_NOTHING, None)])
def test_spellings(replies, letter):
    assert {reply: read for reply in replies if (read := read_choice(reply, OPTIONS)) != letter} == {}


@pytest.mark.parametrize(
    ("reply", "options", "letter"),
    [
        ("A forehand winner.", OPTIONS, "A"),
        ("C. Not sure: player A or B faulted.", OPTIONS, "C"),
        ("Answer: A forehand winner", OPTIONS, "A"),
        ("A", {"A": "B", "B": "A"}, "A"),
        ("C. Alcaraz", {"A": "C. Alcaraz", "B": "J. Draper", "C": "nobody"}, "A"),
        ("C. Alcaraz wins it.", {"A": "Carlos Alcaraz", "B": "Jack Draper", "C": "nobody"}, None),
        ("B. Draper wins it.", {"A": "Carlos Alcaraz", "B": "Jack Draper", "C": "nobody"}, "B"),
        ("Answer:\n(A) A forehand winner\n(B) is wrong.", OPTIONS, "A"),
        ("A (the winner) is my answer", OPTIONS, "A"),
        ("same", {"A": "same", "B": "same"}, None),
        ("-1", {"A": "1", "B": "-1"}, "B"),
        ("(E) none of these", OPTIONS, "E"),
        ("C", {}, "C"),
    ],
)
def test_options_that_look_like_letters_or_each_other(reply, options, letter):
    assert read_choice(reply, options) == letter


def test_a_reply_that_was_cut_off_counts_only_if_it_had_chosen():
    assert read_choice("(B) 2 sh", OPTIONS, is_cut_off=True) == "B"
    assert read_choice("Let us go through them.\n(A)", OPTIONS, is_cut_off=True) is None
    assert read_choice("I see a rally. The answer is A", OPTIONS, is_cut_off=True) is None  # or "A long ..."


def test_the_strict_rule():
    assert [read_strictly(reply) for reply in ("(b) x", "**(B)** x", "**(B) x**", " \n(B)")] == ["B"] * 4
    assert not any(map(read_strictly, ("B", "B.", "(B).", "(B)x", "Answer: (B)", "(\u00e9) x", "(BB) x")))


@pytest.mark.parametrize(
    "question",
    [
        "Who?\n(A) one\n(B) two", "Who?\r\nA. one\r\nB. two\r\nAnswer with the letter.", "Who?\n a) one\n b) two",
        "Who? (A) one (B) two", "Who? A. one, B. two", "Like so:\n(A) x\n(B) y\n(C) z\nWho?\n(A) one\n(B) two",
    ],
)  # fmt: skip
def test_ways_to_list_options(question):
    assert read_options(question) == {"A": "one", "B": "two"}


@given(st.lists(st.sampled_from([*MEANS_B, *MEANS_NOTHING, "\n", "(", "\\"]), max_size=4), st.booleans())
def test_any_reply_gives_a_letter_that_it_could_mean_or_none(parts, is_cut_off):
    assert read_choice(" ".join(parts), OPTIONS, is_cut_off) in (None, *OPTIONS)


def test_real_rows_are_read_from_their_letter_or_their_text(shared):
    rows = [parse_row(0, fields, False) for path in (shared / "rows").glob("*.jsonl") for fields in read_rows(path)]
    choices = [row for row in rows if row.fields["evaluation_type"] == "mcq"]
    assert choices
    for row in choices:
        options, truth = read_options(row.turns[-1].text), row.ground_truth
        replies = (truth, truth[4:], f"{truth[1]}. {truth[4:]}", f"The answer is {truth}")
        assert [read_choice(reply, options) for reply in replies] == [truth[1]] * 4

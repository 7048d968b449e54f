"""How replies are spelt, and what a careful reader takes them for."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from avlm.data.options import read_options
from avlm.evals.choices.letters import read_choice, read_strictly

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
    # After a correction
    "A. No wait, B.", "(A) Sorry, I meant (B).", "The answer is A. Correction: B.", "I'd say A. No, B.", "~~A~~ B",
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
    "(A) would need a winner. (B) would need a return.",
    "It lies between (A) and (B).", "The player's name is B",
    "We can eliminate option (A).", "(A) can be ruled out.", "Anything but (A).", "It is unlikely to be (A).", "A - B",
    "All are plausible except (D).", "The answer is A, but it could also be B.", '{"answer": "A or B"}',
    "Choose the best answer:\n(A) A forehand winner\n(B) 2 shots", "Initially I thought the answer is A. It is out.",
    # Taken back
    "A.\nActually, it is out: (B).", "The answer is A. No, that's wrong.",
    # No option's letter
    "(E)", "(E) none of these", "The answer is E.", "Answer: N/A",
    # Unfinished
    "The answer is B. Wait, let me look again", "The answer is",
]  # fmt: skip

# Replies for any order of the options: {X} is the chosen letter, {x} its words, {Y} and {Z} other letters.
QUESTION = "How does the rally end?"
ENDINGS = ["drop shot", "missed volley", "foot fault", "lucky bounce"]
CHOOSES = {
    "a letter within a sentence": [
        "The rally ends with ({X}) {x}. He is far from the ball.", "It finishes on a {x} (option {X}).",
        "He is late, which corresponds to option {X}.", "The option that fits the last stroke is {X}.",
        "Option {X} best describes it.", "Since he never moves, {X} seems most accurate.", "This leads me to {X}.",
        "If I had to guess, I'd say {X}.", "I can't be sure, but my best guess is {X}.",
    ],
    "an option's words": [
        "The rally ends with a {x}.", "I see a {x}, as the crowd groans.", "It's a {x} rather than a {y}.",
        "Not a {y} but a {x}.", "It looks like a {y} at first, but it is a {x}.", "A {x} ends the rally.",
        "The rally starts with a {y} and ends with a {x}.",
    ],
    "a closing line": ["He is late.\n\n**{X}. {x}**", "The nearest is:\n\n{X}) my own words", "### Answer\n{X}"],
    "a wrapper": [
        r"\[ \boxed{{\textbf{{({X})}}}} \]", "<why>Not {Y}.</why><answer>{x}</answer>", "[ANSWER]{X}[/ANSWER]",
        '{{"why": "{Y} is right only on clay", "final_answer": "{X}"}}', "{{'answer': '{X}'}}",
    ],
    "a review with a conclusion": [
        "Option {Y}: he stays back.\nOption {Z}: he is calm.\nThus {X} fits best.",
        "- {Y}: no\n- {X}: yes, at the very end\n- {Z}: no", "1. **{y}**: not seen.\n2. **{x}**: this matches.",
        "Answer: {X}\n\nExplanation:\n{Y}. He stays back.\n{Z}. He is calm.",
    ],
    "an elimination": [
        "We can rule out {Y} and {Z}, which leaves {X}.", "It's not {Y} or {Z}. It must be {X}.",
        "I prefer {X} over {Y}.", "({Y}) is tempting, but ({X}) fits better.",
        "It's between {X} and {Y}. He slips, so {X}.",
    ],
    "a counterfactual": [
        "({X}) {x}. Had he run, the answer would be ({Y}).", "The rally ends with a {x}. If he ran, it would be a {y}.",
        "The answer is ({X}) because if it were ({Y}) he would cheer.", "The answer is ({X}). A {x} is not common.",
    ],
    "a correction": [
        "I think it's a {y}. Actually, no, it's a {x}.", "Answer: {Y}\n\nOn second thought, no. Final answer: {X}",
        "I initially thought ({Y}), but it's ({X}).", "The answer is {X}. Let me double-check: he slips. Yes, {X}.",
    ],
    "another language": ["La respuesta es {X}, no ({Y}).", "Die richtige Antwort ist {X}.", "答案是{X}。"],
}  # fmt: skip
CHOOSES_NOTHING = {
    "two choices": [
        "({X}) and ({Y})", "The rally ends with ({X}) {x} and ({Y}) {y}.", "The answer is {X}. The answer is {Y}.",
        "{X} is correct, and so is {Y}.", "({X}) at the start, ({Y}) at the end.", r"\boxed{{{X}}} or \boxed{{{Y}}}",
        '{{"answer": ["{X}", "{Y}"]}}', '{{"answer": "{X}", "answer": "{Y}"}}',
    ],
    "a letter with another option's words": ["({X}) {y}", "Answer: {X}. {y}", "A {y} (option {X})"],
    "a hedge": [
        "Probably {X}, possibly {Y}.", "It's either a {x} or a {y}.", "I'd say {X}, but {Y} is just as likely.",
        "The answer is {X}... or is it {Y}?", "It may be a {y}. The rally ends with a {x}.",
    ],
    "a denial": [
        "There is no {x} here.", "Nothing supports ({X}).", "I disagree with option {X}.", "({X}) makes no sense.",
        "It is not {X}, {Y} or {Z}.", "{X}. {x}. This is incorrect.", "No es ({X}).", "Antwort {X} ist falsch.",
    ],
    "a discussion": [
        "A {x} means that the point is lost.", "Let me consider option {X}.", "Some would say the answer is {X}.",
        "The previous rally ended with a {x}.", "({X}) {x}: he is near.\n({Y}) {y}: he is far.",
        "The options are: ({X}) {x}, ({Y}) {y}.",
    ],
    "a refusal": ["I can't tell a {x} from a {y}.", "I cannot watch videos. Many rallies end with a {x}."],
    "a working": ["a) To see how it ends, we count the strokes", "(a) Find the server, (b) count, (c) decide."],
}  # fmt: skip


def misreadings(templates, chooses):
    """Each template is filled in for several orders of the options, so that the reading has to move with them."""
    shuffler, wrong = random.Random(0), {}
    for _ in range(12):
        options = dict(zip("ABCD", shuffler.sample(ENDINGS, 4), strict=True))
        x, y, z = shuffler.sample("ABCD", 3)
        for template in templates:
            reply = template.format(X=x, Y=y, Z=z, x=options[x], y=options[y])
            if (read := read_choice(reply, options, question=QUESTION)) != (x if chooses else None):
                wrong[reply] = read
    return wrong


def readings_of(question, replies):
    return {reply: read_choice(reply, read_options(question), question=question) for reply in replies}


@pytest.mark.parametrize(("replies", "letter"), [(MEANS_B, "B"), (MEANS_NOTHING, None)])
def test_spellings(replies, letter):
    assert {reply: read for reply in replies if (read := read_choice(reply, OPTIONS)) != letter} == {}


@pytest.mark.parametrize("kind", CHOOSES)
def test_one_clear_choice_is_read_in_any_order_of_the_options(kind):
    assert misreadings(CHOOSES[kind], chooses=True) == {}


@pytest.mark.parametrize("kind", CHOOSES_NOTHING)
def test_no_choice_or_two_is_unread_in_any_order_of_the_options(kind):
    assert misreadings(CHOOSES_NOTHING[kind], chooses=False) == {}


@pytest.mark.parametrize(
    ("question", "readings"),
    [
        ("How many strokes?\n(A) 5\n(B) 15\n(C) 150\n(D) -5", {
            "Answer: 15": "B", "I count fifteen strokes.": "B", "150": "C", "-5": "D", "It is 15-0.": None, "1.5": None,
            "More than 5.": None, "There are 7 strokes, 5 of them lobs.": None, "Player 5 serves.": None}),
        ("Is it out?\n(A) Yes\n(B) No", {
            "Answer: No": "B", "No. It is on the line.": "B", "Yes it is.": "A", "Yes, it's close but long.": "A",
            "There is no way to tell.": None, "Yes and no.": None, "No, I can't watch videos.": None, "A. No": None}),
        ("Where does it land?\n(A) In\n(B) Out", {"The ball is in.": "A", "He runs out of time in the end.": None}),
        ("Which mark?\n(A) (C)\n(B) (A)\n(C) (B)", {"Answer: A. (C)": "A", "(B) (A)": "B", "C": "C"}),
        ("Which?\n(A) B\n(B) A\n(C) A and B", {"A": "A", "(C) A and B": "C", "A and B": "C", "(A) and (B)": None}),
        ("Which sides?\n(A) L,L\n(B) L,R\n(C) R,L", {"B. L, R": "B", "They go R, L.": "C"}),
        ("Which stroke?\n(A) Lob\n(B) Topspin lob\n(C) Not a lob\n(D) None of the above", {
            "It is a lob.": "A", "It is a topspin lob.": "B", "It's not a lob.": "C",
            "He hits a lob with topspin.": None, "It is a smash, so none of the above.": "D"}),
        ("Who won?\n(A) Ana Ruiz\n(B) Bo Chen", {
            "Ruiz serves, and Chen wins.": "B", "It was won by Bo Chen.": "B", "The winner is Ruiz.": "A",
            "Ana Ruiz lost.": None, "The ball flies past Ruiz.": None}),
        ("Who won?\n(A) Carla Ruiz\n(B) Bo Chen\n(C) nobody", {"C. Ruiz hits it.": None, "B. Chen wins it.": "B"}),
        ("What happens?\n(A) Ana Ruiz served and Bo Chen won\n(B) Bo Chen served and Ana Ruiz won", {
            "Here Chen serves, and Ruiz wins.": "B", "Bo Chen served.": None}),
        ("What is the score?\n(A) Ruiz vs. Chen:{1-0, 0-15}\n(B) Ruiz vs. Chen:{1-0, 15-0}", {
            "The score is 15-0.": "B", "The score before the point was 15-0.": None}),
        ("How does it end?\n(A) Forced error: under pressure\n(B) Unforced error: not under pressure", {
            "It ends with an unforced error.": "B", "(A) Forced error": "A"}),
        ("Which is NOT seen?\n(A) A lob\n(B) A smash", {"The clip shows a lob.": None, "A smash.": "B"}),
        ("Which?\n(A) same\n(B) same", {"same": None, "(B) same": "B"}),
        ("No options are listed.", {"C": "C", "(B) A and B": "B", "(A) and (B)": None}),
    ],
)  # fmt: skip
def test_options_that_look_like_letters_everyday_words_or_each_other(question, readings):
    assert readings_of(question, readings) == readings


@pytest.mark.parametrize(
    ("question", "readings"),
    [
        ("Which of these is NOT seen in the clip?\nA. A kite\nB. A canoe\nC. A tent", {
            "There is no canoe.": "B", "The tent never appears.": "C", "I see a kite and a tent, but not a canoe.": "B",
            "The one that is not shown is (C).": "C", "Option A is missing from the clip.": "A", "So it is B.": "B",
            "A. Kite - seen\nB. Canoe - not seen\nC. Tent - seen": "B", "Option A is shown.": None,
            "The clip opens on (A) a kite.": None, "There is no kite and no tent.": None, "B is incorrect.": None,
            "The kite is missing its tail.": None, "The tent is not seen until dusk.": None,
            "The kite is not seen, nor is the tent.": None, "Perhaps there is no canoe.": None}),
        ("Which tool does she not use?\nA. Saw\nB. Drill", {
            "She never uses the drill.": "B", "She uses the drill.": None, "The drill is not charged.": None}),
        ("Which statement is false?\nA. It snows\nB. A bell rings", {
            "Statement B is false.": "B", "A: true\nB: false": "B", "Statement A is true.": None}),
        ("Which statement is true?\nA. It snows\nB. A bell rings", {
            "Statement A is true.": "A", "Statement B is false.": None}),
        ("Is the claim true or false?\nA. True\nB. False", {"A is incorrect.": None}),
        ("Does she score or not?\nA. She scores\nB. She misses", {"It is not B.": None}),
        ("Why does he not answer?\nA. He is asleep\nB. He is outside", {"There is no sign that he is asleep.": None}),
    ],
)  # fmt: skip
def test_a_denial_is_a_choice_only_if_the_question_asks_for_the_odd_one_out(question, readings):
    assert readings_of(question, readings) == readings


@pytest.mark.parametrize(
    ("question", "readings"),
    [
        ("How does the drone move?\nA. From north to south\nB. It hovers in place\nC. It climbs", {
            "The drone hovers in place.": "B", "North to south.": "A", "South to north.": None,
            "The drone climbs while a boat moves from north to south.": None}),
        ("How does the boy feel at the finish?\nA. Proud\nB. Nervous", {
            "Though he is nervous on the way, he is proud at the finish.": "A",
            "Though he is nervous, he smiles.": None}),
        ("What colour is the van?\nA. Green\nB. Grey", {
            "A man in a grey hat parks a green van.": "A", "The van is brown. The wall is grey.": None}),
        ("Which bird sings first?\nA. Robin\nB. Wren", {
            "A wren sings first, followed by a robin.": "B", "The robin sings last.": None,
            "A crow sings first, then a robin.": None}),
        ("What is the number of the runner who wins?\nA. 4\nB. 12", {"The runner who wins wears number 12.": "B"}),
        ("How many laps does she run?\nA. 4\nB. More than 4", {
            "She runs more than 4 laps, 6 in all.": "B", "She overtakes number 4.": None}),
        ("What is the talk about?\nA. How bees dance\nB. Honey prices", {
            "It is mostly about how bees dance.": "A", "I am uncertain about honey prices.": None}),
        ("Where does she put the key?\nA. In the drawer\nB. On the shelf", {
            "The shelf.": "B", "She puts it into the drawer.": "A", "Under the shelf.": None}),
        ("Why does she stop?\nA. It starts to snow\nB. She drops a glove", {
            "Because it started snowing.": "A", "She is dropping a glove.": "B"}),
    ],
)  # fmt: skip
def test_words_in_passing_are_a_choice_only_if_they_answer_the_question(question, readings):
    assert readings_of(question, readings) == readings


@pytest.mark.parametrize(
    ("question", "readings"),
    [
        ("What does she do?\nA. She paints the fence\nB. She paints the gate\nC. She lifts a box and drops it", {
            "She carefully paints the garden fence.": "A", "She lifts a box and drops the thing.": "C",
            "She nearly paints the fence.": None, "She paints the shed opposite the fence.": None,
            "She paints behind the fence.": None, "She watches him paint the gate.": None,
            "She lifts a box and drops nothing.": None,
            "(B) She paints the old fence.": None}),
        ("In what order do they appear?\nA. fox, owl, deer\nB. owl, fox, deer", {
            "An owl first, then comes a fox, and finally a deer.": "B", "A fox, no owl, and a deer.": None,
            "A fox after an owl, then a deer.": None, "A fox, then a deer, an owl, a deer.": None}),
        ("What happens to the kite?\nA. It hits a tree\nB. It falls down", {
            "The kite hits a tree and stays there.": "A", "The kite hits a tree and falls down.": None,
            "The drone hits a tree.": None}),
        ("Is the driver awake?\nA. Yes, he is alert\nB. No, he is asleep", {
            "No. The driver is asleep.": "B", "Yes. The driver is asleep.": None}),
        ("What would happen if the rope broke?\nA. The crate would fall\nB. The crate would swing", {
            "If the rope broke, the crate would fall.": "A", "Without the rope, the crate would swing.": "B",
            "If the hook broke, the crate would fall.": None, "B is the most plausible scenario.": "B",
            "B is the most plausible trap.": None, "A. Actually, I will switch my answer to B.": "B",
            "A. I will not switch to B.": "A"}),
        ("Which stroke wins the point?\nA. Lob\nB. Smash", {
            "A lob from the baseline wins the point.": "A", "A lob from him nearly wins the point.": None,
            "A lob from the baseline goes long.": None, "It is a smash attempt.": None,
            "She hits a smash after he lobs.": "B"}),
        ("Which defence does team 7 play?\nA. 2-3\nB. Box and one", {
            "It is a 2-3 zone.": "A", "Team 7 plays a box and one.": "B"}),
        ("Where is he tagged?\nA. Base\nB. Plate", {"He is tagged at first base.": "A"}),
        ("How does he feel?\nA. Calm\nB. Angry", {
            "He looks calm and then shouts, so he is angry.": "B", "He is calm, so she is angry.": None,
            "He is at first calm.": None}),
        ("What is the call?\nA. Traveling\nB. Charging", {"The call is travelling.": "A"}),
    ],
)  # fmt: skip
def test_a_loose_quotation_is_read_only_if_it_keeps_the_meaning(question, readings):
    assert readings_of(question, readings) == readings


def test_the_article_and_the_letter_a():
    replies = ("A forehand winner.", "Answer: A forehand winner", "A fits best.", "A (the winner) is my answer", "a.")
    assert [read_choice(reply, OPTIONS) for reply in replies] == ["A"] * 5


@pytest.mark.parametrize(
    ("reply", "letter"),
    [
        ("(B) 2 sh", "B"),
        ("Answer: B\nLet me explain why. The", "B"),
        ("Let us go through them.\n(A)", None),
        ("Option A: A forehand winner. The ball", None),
        ("I see a rally. The answer is A", None),  # or "A long ..."
        ("He hits a forehand winner, and the", None),
        ("The answer is (B) or", None),
        ("The answer is red", None),  # or "reddish"
        ("So it's B. However, at the end of", None),
    ],
)
def test_a_reply_that_was_cut_off_counts_only_if_it_had_chosen(reply, letter):
    assert read_choice(reply, OPTIONS, is_cut_off=True) == letter


@pytest.mark.parametrize("loop", ["He runs. ", "most likely, ", "(", '{"a": ', "\\text{", "\n ", "not A, "])
def test_a_choice_is_found_after_a_model_has_looped(loop):
    assert read_choice(loop * 3000 + ".\nThe answer is B.", OPTIONS) == "B"


def test_the_strict_rule():
    assert [read_strictly(reply) for reply in ("(b) x", "**(B)** x", "**(B) x**", " \n(B)")] == ["B"] * 4
    assert not any(map(read_strictly, ("B", "B.", "(B).", "(B)x", "Answer: (B)", "(\u00e9) x", "(BB) x")))


@pytest.mark.parametrize(
    "question",
    [
        "Who?\n(A) one\n(B) two", "Who?\r\nA. one\r\nB. two\r\nAnswer with the letter.", "Who?\n a) one\n b) two",
        "Who? (A) one (B) two", "Who? A. one, B. two", "Like so:\n(A) x\n(B) y\n(C) z\nWho?\n(A) one\n(B) two",
        "Who?\n**A.** one\n**B.** two", "Who?\nOption A: one\nOption B: two", "Who?\nA - one\nB - two",
        "Who?\n(A)\none\n(B)\ntwo", "Who? Options: A. one\nB. two", "Who? (A)one (B)two. Answer with the letter.",
        "Who? ['A. one', 'B. two']", 'Who? {"A": "one", "B": "two"}', "Is it (A) one or (B) two?",
        "Who?\n\uff08A\uff09one\n\uff08B\uff09two", "Who?\nA.one\nB.two", "Who?\n| A | one |\n| B | two |",
        "Q: Who?\n(A) one\n(B) two\nA:",
    ],
)  # fmt: skip
def test_ways_to_list_options(question):
    assert read_options(question) == {"A": "one", "B": "two"}


def test_options_within_a_line_may_hold_letters():
    assert read_options("Who? (A) B. Chen (B) (A) (C) both") == {"A": "B. Chen", "B": "(A)", "C": "both"}


@settings(derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([*MEANS_B, *MEANS_NOTHING, "\n", "(", "\\"]), max_size=4), st.booleans())
def test_any_reply_gives_a_letter_that_it_could_mean_or_none(parts, is_cut_off):
    assert read_choice(" ".join(parts), OPTIONS, is_cut_off) in (None, *OPTIONS)


@pytest.mark.parametrize(
    "texts",
    [
        ["3", "4", "5", "More than 5"],
        ["Forehand", "Backhand", "Forehand volley", "Overhead smash"],
        ["The near player won with an ace.", "The far player won with an ace.", "The near player hit the net."],
        ["Yes, the first serve was in.", "No, the first serve was a fault."],
        ["15-30", "30-15", "40-40", "Advantage to the server"],
    ],
)
def test_options_that_are_alike_are_read_from_their_letter_or_their_text(texts):
    question = "What happened in this point?\n" + "\n".join(map("({}) {}".format, "ABCD", texts))
    options = read_options(question)
    assert list(options.values()) == texts
    for letter, text in options.items():
        truth = f"({letter}) {text}"
        replies = (truth, text, f"{letter}. {text}", f"The answer is {truth}", f"I see this: {text}")
        assert [read_choice(reply, options, question=question) for reply in replies] == [letter] * 5

"""How well replies are read, on a model-written, model-labelled set that the reader was not tuned on.

python benchmarks/read_replies.py

Once the reader is changed to suit these replies, the figure needs a new set.
"""

import json
import sys
from collections import Counter
from pathlib import Path

sys.path.insert(1, str(Path(__file__).resolve().parents[1]))

from avlm.data.options import read_options
from avlm.evals.choices.letters import read_choice, read_strictly


def carefully(row):
    return read_choice(row["reply"], read_options(row["question"]), row["kind"] == "cut_off", row["question"])


def strictly(row):
    return read_strictly(row["reply"])


def outcome(row, letter):
    reading = "unread" if letter is None else "read rightly" if letter == row["should_read"] else "misread"
    return f"{'one clear choice' if row['should_read'] else 'none'}, {reading}"


if __name__ == "__main__":
    rows = [json.loads(line) for line in Path(__file__).with_name("replies.jsonl").read_bytes().splitlines()]
    for rule in (carefully, strictly):
        print(rule.__name__, dict(sorted(Counter(outcome(row, rule(row)) for row in rows).items())))

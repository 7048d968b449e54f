import pytest

from tests.support.inputs import hf_row, write_clip, write_rows

QUESTIONS = ["Who served?", "Où est la balle ?\n(A) in\n(B) out", "Sum up."]


@pytest.fixture
def job(tmp_path, native):
    """The settings of a run of 12 rows, in which a clip's rows are not neighbours. Odd clips have no sound."""
    for clip in range(4):
        write_clip(tmp_path / f"{clip}.mp4", frames=10 + 5 * clip, sound=clip % 2 == 0, seed=clip)
    rows = [hf_row(f"{clip}.mp4", text, id=f"{clip}-{n}") for n, text in enumerate(QUESTIONS) for clip in range(4)]
    data = write_rows(tmp_path / "rows.jsonl", rows)
    return {
        "model_path": native,
        "data_path": data,
        "base_output_dir": tmp_path / "out",
        "max_new_tokens": 6,
        "device": "cpu",
    }

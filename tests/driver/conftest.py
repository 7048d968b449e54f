import pytest

from tests.support.inputs import hf_row, write_clip, write_rows

QUESTIONS = ["Who served?", "Où est la balle ?\n(A) in\n(B) out", "Sum up."]


def write_job(folder, model_path):
    """The settings of a run of 12 rows, in which a clip's rows are not neighbours. Odd clips have no sound."""
    for clip in range(4):
        write_clip(folder / f"{clip}.mp4", frames=10 + 5 * clip, sound=clip % 2 == 0, seed=clip)
    rows = [hf_row(f"{clip}.mp4", text, id=f"{clip}-{n}") for n, text in enumerate(QUESTIONS) for clip in range(4)]
    data = write_rows(folder / "rows.jsonl", rows)
    return {
        "model_path": model_path,
        "data_path": data,
        "base_output_dir": folder / "out",
        "max_new_tokens": 6,
        "device": "cpu",
    }


@pytest.fixture
def job(tmp_path, native):
    return write_job(tmp_path, native)

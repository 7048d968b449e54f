import multiprocessing
import os

import pytest

from avlm.config.environment import missing_variables
from tests.megatron.runs import HANG_SECONDS, ON_GPU, Run
from tests.support import forked_ranks
from tests.support.inputs import hf_row, write_clip, write_rows

if not ON_GPU:  # there, importing Bridge starts CUDA, which a forked rank couldn't use
    multiprocessing.set_forkserver_preload([forked_ranks.__name__, "tests.megatron.recording"])
os.environ.update(missing_variables("megatron", "float32"))  # as avlm's launchers do, which most tests go without
forked_ranks.DEADLINE_SECONDS = HANG_SECONDS

BASE, ITERATION = "b08_dist_base_tp2ep1etp2", "iter_0000000"


@pytest.fixture(scope="session")
def rows(tmp_path_factory):
    """Uneven work: 3, 1 and 2 rows about clips with sound, without, and of one frame, and a row with no clip."""
    folder = tmp_path_factory.mktemp("data")
    write_clip(folder / "0.mp4", frames=20)
    write_clip(folder / "1.mp4", frames=15, sound=False, seed=1)
    write_clip(folder / "2.mp4", frames=1, seed=2)
    questions = [(0, "Who served?"), (1, "Sum up."), (0, "In?\n(A) in\n(B) out"), (2, "Who?"), (0, "Why?"), (2, "How?")]
    text_alone = {"conversation": [{"role": "user", "content": "What is a let?"}]}
    return write_rows(folder / "rows.jsonl", [*(hf_row(f"{clip}.mp4", text) for clip, text in questions), text_alone])


@pytest.fixture
def new_run(tiny, rows, tmp_path):
    """`base` and `adapter` are names of the tiny checkpoints, or paths."""

    def new_run(name, base=BASE, adapter=None, **changes):
        values = {
            "model_name": "nemotron_omni_mbridge",
            "model_path": tiny / "megatron" / base,
            "hf_model_path": tiny / "config-only",
            "data_path": rows,
            "max_new_tokens": 4,
            "device": "cpu",
            "dtype": "float32",
            "decode_workers": 1,
            "vision_projector_activation": "relu2",  # files from Bridge 0.5 don't say
        }
        values |= {"adapter_path": tiny / "megatron" / adapter} if adapter else {}
        return Run(tmp_path / name, values | changes)

    return new_run

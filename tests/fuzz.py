"""Coverage-guided fuzzing of the parsers. Any error but a refusal or a row's failure is a finding.

pip install atheris
python -m tests.fuzz rows -max_total_time=300     # or yaml, journal, clip, metadata, chunk
"""

import io
import json
import sys
import tarfile
import tempfile
from contextlib import closing, suppress
from pathlib import Path

import atheris
import torch

with atheris.instrument_imports(include=["avlm", "yaml"]):
    from avlm.checkpoints.megatron.chunks import open_chunks
    from avlm.checkpoints.megatron.index import METADATA, Chunk, Entry, Iteration, read_iteration
    from avlm.config.resolve import CHECKOUT_ROOT, resolve_spec
    from avlm.console import silence
    from avlm.data.dataset import Dataset
    from avlm.errors import RefusedError, RowError
    from avlm.media.clip import MediaOptions
    from avlm.media.frame_rule import FrameRule
    from avlm.media.reader import read_clip, skim_outline
    from avlm.runs.journal import JournalIndex
    from avlm.runs.merge import publish_predictions
    from avlm.runs.records import make_record
    from tests.support.inputs import hf_row, make_spec, write_clip


def rows(folder):
    spec = make_spec(data_path=folder / "input")
    legacy = {"video": "a.mp4", "conversations": [{"from": "human", "value": "<video>\nWho?"}]}
    samples = [hf_row("é.mp4", "Who?", id=1), legacy]

    def parse():
        with closing(Dataset(spec.data, spec.view.preset)) as dataset:
            for row in map(dataset.row, range(len(dataset))):
                assert row.problem or row.turns[-1].role == "user"
                json.dumps(make_record(row, error=row.problem))

    lines = "\n".join(map(json.dumps, samples))
    return folder / "input", parse, [lines.encode(), lines.encode("utf-16"), json.dumps(samples, indent=1).encode()]


def yaml(folder):
    seeds = [path.read_bytes() for path in CHECKOUT_ROOT.glob("avlm/inference/*/configs/*.yaml")]
    return folder / "input", lambda: resolve_spec(folder / "input"), [*seeds, b"a: &a {b: !!str 1}\n<<: *a\n"]


def journal(folder):
    (folder / "rank_results").mkdir()
    seed = b'{"index": 1, "inference_status": "success", "finish_reason": "stop"}\n'

    def merge():
        merged = publish_predictions(JournalIndex(folder, 3), folder)
        assert len(json.loads(merged.with_suffix(".json").read_bytes())) == merged.read_bytes().count(b"\n")

    return folder / "rank_results/rank_0.jsonl", merge, [seed * 2]


def clip(folder):
    path, options = folder / "input.mp4", MediaOptions(FrameRule(5, 4), sampling_rate=16000)

    def read():
        for reader in (skim_outline, read_clip):
            try:
                reader(str(path), options)
            except RowError as error:  # the reader catches everything, and names only what it didn't foresee by type
                assert "Error: " not in str(error), error

    kinds = ("mp4", "mkv", "ts", "avi")
    return path, read, [write_clip(folder / f"seed.{kind}", frames=6, fps=25).read_bytes() for kind in kinds]


def metadata(folder):
    with tarfile.open(Path(__file__).parent / "fixtures/omni-tiny.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    path = min(folder.rglob(METADATA), key=lambda path: path.stat().st_size)
    path.with_name("run_config.yaml").write_text("a: 1")
    return path, lambda: open_chunks(read_iteration(path.parent)), [path.read_bytes()]


def chunk(folder):
    path = folder / "input"
    torch.save(torch.ones(3, 2).T, seed := io.BytesIO())

    def read():
        entry = Entry((2, 3), "float32", [Chunk((0, 0), (2, 3), path, range(path.stat().st_size))])
        open_chunks(Iteration(folder, {"w": entry}, {}, False))["w"].read()

    return path, read, [seed.getvalue()]


def fuzz(target, flags, folder):
    path, parse, seeds = target(folder)
    (corpus := folder / "corpus").mkdir()
    for number, seed in enumerate(seeds):
        (corpus / str(number)).write_bytes(seed)

    def try_input(data):
        path.write_bytes(data)
        with suppress(RefusedError):
            parse()

    silence()
    atheris.Setup([sys.argv[0], str(corpus), "-timeout=20", *flags], try_input)
    atheris.Fuzz()


if __name__ == "__main__":
    targets = {target.__name__: target for target in (rows, yaml, journal, clip, metadata, chunk)}
    with tempfile.TemporaryDirectory() as scratch:
        fuzz(targets[sys.argv[1]], sys.argv[2:], Path(scratch))

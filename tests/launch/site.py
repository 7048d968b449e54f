"""A user's files and login shell, for tests of submit and shell."""

import json
import os
import subprocess
import sys
from pathlib import Path

import yaml

from tests.support.inputs import hf_row, write_rows

CHECKOUT = Path(__file__).resolve().parents[2]
AWKWARD = """it's "a", $HOME `id` %j #é"""


class Site:
    """Everything lies in a folder with an awkward name. The checkpoint and the clip only look real."""

    def __init__(self, root, **variables):
        self.folder = root / AWKWARD
        model = self.folder / "model"
        model.mkdir(parents=True)
        for name in ("model.safetensors", "config.json", "tokenizer.json", "processor_config.json"):
            (model / name).write_text("{}")
        (self.folder / "clip.mp4").write_text("never decoded")
        self.data = write_rows(self.folder / "rows.jsonl", [hf_row("clip.mp4", "Who?")])
        self.config, self.launch_file = self.folder / "config.yaml", self.folder / "launch.yaml"
        self.run_dir, self.logs = self.folder / "out" / AWKWARD, self.folder / "logs"
        self.settings = {
            "model_path": str(model), "data_path": str(self.data), "base_output_dir": str(self.run_dir.parent),
            "inference_name": AWKWARD, "device": "cpu",
        }  # fmt: skip
        self.launch = {
            "num_nodes": 2, "GPUS_PER_NODE": 1, "CACHE_DIR": str(self.folder / "cache"), "LOGS_DIR": str(self.logs),
            "RACE_POLL_INTERVAL": 0.2, "INFERENCE_CONFIG": str(self.config),
        }  # fmt: skip
        self.variables = {
            "PATH": os.environ["PATH"], "HOME": str(root), "PYTHONPATH": str(CHECKOUT), "AVLM_PYTHON": sys.executable,
            "CLUSTER_PARAMS": str(self.launch_file), **variables,
        }  # fmt: skip

    def start(self, *command, stdin=subprocess.DEVNULL, **variables):
        self.config.write_text(yaml.safe_dump(self.settings))
        self.launch_file.write_text(yaml.safe_dump(self.launch, sort_keys=False))
        return subprocess.Popen(
            list(map(str, command)), env=self.variables | variables, cwd=self.folder, text=True, stdin=stdin,
            stdout=subprocess.PIPE, stderr=subprocess.PIPE,
        )  # fmt: skip

    def run(self, *command, expect=0, **variables):
        return finish(self.start(*command, **variables), expect)

    def avlm(self, *arguments, **options):
        return self.run(sys.executable, "-m", "avlm", *arguments, **options)

    def status(self):
        return json.loads(self.avlm("status", self.run_dir, "--json").stdout)

    def log(self):
        return "".join(path.read_text() for path in sorted(self.logs.glob("slurm_*.out")))

    def put_on_path(self, name, script):
        program = self.folder.parent / "bin" / name
        program.parent.mkdir(exist_ok=True)
        program.write_text(f"#!/bin/sh\n{script}\n")
        program.chmod(0o755)
        self.variables["PATH"] = f"{program.parent}:{self.variables['PATH']}"
        return program


def finish(process, expect=0):
    try:
        stdout, stderr = process.communicate(timeout=300)
    finally:
        process.kill()
    assert process.returncode == expect, stdout + stderr
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def script(backend, name):
    return next((CHECKOUT / "avlm/inference" / backend / "slurm").glob(f"*/{name}"))


def install_version(folder, name, version):
    """Makes a library seem to have that version, to a Python that has the folder first on its path."""
    description = folder / f"{name}-{version}.dist-info"
    description.mkdir(parents=True)
    (description / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    return folder

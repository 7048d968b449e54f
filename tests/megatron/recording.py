"""Imported in a rank, this installs the stand-ins and notes what the engine does in the folder of RECORD_TO."""

import os
from pathlib import Path

import torch

import tests.megatron.stand_ins  # isort: skip  # noqa: F401 (before Megatron is imported)

from avlm.families.omni.bridge import model as building
from avlm.families.omni.bridge.engine import MegatronEngine
from tests.megatron.runs import RECORD_TO, LogitsFiles

_start_engine, _build_model = MegatronEngine.__init__, building.build_model


def _start_observed(engine, runner, replica, observer=None):
    _start_engine(engine, runner, replica, observer or LogitsFiles(Path(os.environ[RECORD_TO])))


def _note(line):
    with Path(os.environ[RECORD_TO], f"rank{os.environ.get('RANK', 0)}.log").open("a") as log:
        print(line, file=log)


def _build_watched(*arguments):
    model = _build_model(*arguments)
    if RECORD_TO not in os.environ:
        return model
    _note(f"weights {sum(map(torch.numel, model.parameters()))}")
    model.vision_model.register_forward_hook(lambda *_: _note("vision 1"))
    model.sound_model.register_forward_hook(lambda *_: _note("sound 1"))
    model.language_model.decoder.final_norm.register_forward_hook(lambda _, __, out: _note(f"tokens {len(out)}"))
    return model


MegatronEngine.__init__, building.build_model = _start_observed, _build_watched

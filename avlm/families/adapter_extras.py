"""What lies beside an adapter and belongs to the trained model: whole weights, a chat template, other settings."""

from pathlib import Path
from typing import NamedTuple

from avlm.checkpoints.adapter_files import weights_beside
from avlm.checkpoints.chat_templates import Template, adapters_template
from avlm.checkpoints.locate import ADAPTER_CONFIG, Checkpoint
from avlm.config.spec import ModelSpec
from avlm.console import say, warn
from avlm.errors import RefusedError


class AdapterExtras(NamedTuple):
    """The files beside an adapter that a run uses."""

    weights: tuple[Path, ...] = ()
    template: Template | None = None
    folder: Path | None = None  # of its tokenizer, processor settings and generation config, if it has them
    are_left_out: bool = False  # by a run that began in format 1

    @property
    def details(self) -> dict[str, str]:
        files = {"trained weights": self.weights, "chat template": [self.template.path] if self.template else []}
        return {label: ", ".join(map(str, paths)) for label, paths in files.items() if paths}

    def accepts(self, label: str, path: Path) -> bool:
        """Whether to take settings that differ from the base's from that file. Says what it decides."""
        if self.are_left_out:
            _warn_of_leaving_out(label, path)
        else:
            say(f"using the adapter's {label} in {path}")
        return not self.are_left_out


def find_extras(spec: ModelSpec, adapter: Path, checkpoint: Checkpoint, fallback: Path | None) -> AdapterExtras:
    """A run that began in format 1 began without them, and so goes on without them."""
    base_folders = [checkpoint.folder, *filter(None, [fallback])]
    try:
        weights = weights_beside(adapter, adapter == checkpoint.folder.resolve(), checkpoint.weight_files)
        if weights and not (adapter / ADAPTER_CONFIG).exists():
            raise RefusedError(f"{weights[0]} can't be applied with a Megatron adapter; move it out of that folder")
        extras = AdapterExtras(weights, adapters_template(adapter, base_folders), adapter)
    except RefusedError as error:
        spec.refuse_new_run(str(error))
        extras = AdapterExtras()
    if not spec.continues_format_1:
        return extras
    for label, paths in extras.details.items():
        _warn_of_leaving_out(label, paths)
    return AdapterExtras(folder=adapter, are_left_out=True)


def _warn_of_leaving_out(label: str, paths: object) -> None:
    warn(f"this run goes on as it began, without the adapter's {label} in {paths}", affects_scores=True)

"""The flags of every command that takes a run's settings."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

from avlm.config.rank_environment import RankEnvironment
from avlm.config.resolve import Override, resolve_settings
from avlm.console import silence
from avlm.errors import RefusedError

_SETTING_FLAGS = {
    "inference_name": "The run folder's name.",
    "base_output_dir": "Where run folders go.",
    "data_path": "The JSONL file of questions.",
    "model_path": "A hub id, an HF folder, a training step's folder, or a checkpoints root.",
    "adapter_path": "A LoRA adapter; `none` removes the YAML's.",
    "is_fsdp": "For Megatron checkpoints: true or false.",
    "fsdp_sharding_strategy": "For Megatron checkpoints.",
    "max_inference_samples": "Answer only this many rows.",
    "max_inference_samples_seed": "Draw those rows with this seed; negative takes the first.",
    "ranks": "Ranks on this machine. The default is one for each visible GPU.",
}


def _option(name: str, kind: Any, default: Any, flag: str, text: str, metavar: str | None = None) -> inspect.Parameter:
    annotation = Annotated[kind, typer.Option(flag, help=text, metavar=metavar, show_default=False)]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _flag(key: str) -> str:
    return f"--{key.replace('_', '-')}"


_OPTIONS = [
    _option("config", str | None, None, "--config", "A YAML file of settings. INFERENCE_CONFIG stands for it.", "FILE"),
    _option("assignments", list[str] | None, None, "--set", "Any setting; may be repeated.", "KEY=VALUE"),
    _option("resume", bool, False, "--resume", "Go on with the run of this name."),
    *(_option(key, str | None, None, _flag(key), text, "VALUE") for key, text in _SETTING_FLAGS.items()),
]


def takes_settings(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command those flags, and passes it the resolved `Settings` as its first argument."""

    @functools.wraps(command)
    def with_flags(config: str | None, assignments: list[str] | None, resume: bool, **arguments: Any) -> None:
        if RankEnvironment.read().rank > 0:
            silence()
        overrides = [_parse_assignment(text) for text in assignments or []]
        overrides += [Override(key, arguments.pop(key), _flag(key)) for key in _SETTING_FLAGS]
        overrides += [Override("resume", True, "--resume")] * resume
        command(resolve_settings(config, overrides), **arguments)

    own = list(inspect.signature(command).parameters.values())[1:]
    parameters = [*_OPTIONS, *(parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY) for parameter in own)]
    with_flags.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    with_flags.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return with_flags


def _parse_assignment(text: str) -> Override:
    key, equals, value = text.partition("=")
    if not equals:
        raise RefusedError(f"--set takes KEY=VALUE, not {text!r}")
    return Override(key.strip(), value, "--set")

"""The flags of every command that takes a run's settings, or talks to Slurm."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import typer

from avlm.config import environment
from avlm.config.environment import RankEnvironment
from avlm.config.launch_file import resolve_launch
from avlm.config.layers import Override
from avlm.config.spec import KEYS, SETTINGS
from avlm.config.vary import VARY
from avlm.console import silence
from avlm.errors import RefusedError

# Every key has a flag. `--help` shows these, and `avlm settings` all.
_SHOWN_KEYS = (
    "inference_name", "base_output_dir", "data_path", "model_path", "adapter_path", "max_inference_samples",
    "max_inference_samples_seed", "video_fps", "max_video_frames", "max_new_tokens", "temperature", "choice_probs",
    "ranks",
)  # fmt: skip
_FLAG_KEYS = tuple(key for key in KEYS if key != "resume")


def _option(name: str, kind: Any, default: Any, *flags: str, **options: Any) -> inspect.Parameter:
    annotation = Annotated[kind, typer.Option(*flags, show_default=False, **options)]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _setting_option(key: str) -> inspect.Parameter:
    """A list, so that a second value can be refused."""
    meaning, is_hidden = f"{SETTINGS[key].description}.", key not in _SHOWN_KEYS
    return _option(key, list[str] | None, None, flag_of(key), help=meaning, metavar="VALUE", hidden=is_hidden)


def flag_of(key: str) -> str:
    return f"--{key.replace('_', '-')}"


_CONFIG_HELP = "A YAML file of settings. INFERENCE_CONFIG stands for it."
_SET_HELP = "Any key that `avlm settings` lists; may be repeated. Each also has a flag of its own."
_OPTIONS = [
    _option("config", str | None, None, "--config", help=_CONFIG_HELP, metavar="FILE"),
    _option("assignments", list[str] | None, None, "--set", help=_SET_HELP, metavar="KEY=VALUE"),
    _option("resume", bool, False, "--resume", help="Go on with the run of this name."),
    *map(_setting_option, _FLAG_KEYS),
]
_VARY_HELP = "Make a sweep, with a run for each value; repeat it for more values and keys. A path may be a glob."
_VARY_OPTION = _option(VARY, list[str] | None, None, "--vary", help=_VARY_HELP, metavar="KEY=VALUE")


def takes_job(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command those flags and `--vary`, and passes it the job as its first argument."""

    def resolve(config: str | None, overrides: list[Override]) -> object:
        from avlm.launch.cells import resolve_job

        return resolve_job(config, overrides)

    return takes_spec(command, resolve, [_VARY_OPTION])


def takes_spec(
    command: Callable[..., None],
    resolve: Callable[[str | None, list[Override]], object],
    more: Sequence[inspect.Parameter] = (),
) -> Callable[..., None]:
    """Gives a command those flags, and passes it the resolved spec as its first argument."""

    @functools.wraps(command)
    def with_flags(config: str | None, assignments: list[str] | None, resume: bool, **arguments: Any) -> None:
        if RankEnvironment.read().rank > 0:
            silence()
        overrides = [_parse_assignment(text) for text in assignments or []]
        overrides += [Override(key, value, flag_of(key)) for key in _FLAG_KEYS for value in arguments.pop(key) or []]
        overrides += [Override(VARY, text, "--vary") for text in arguments.pop(VARY, None) or []]
        if resume:
            overrides.append(Override("resume", "true", "--resume"))
        command(resolve(config, overrides), **arguments)

    own = list(inspect.signature(command).parameters.values())[1:]
    return _with_parameters(with_flags, [*_OPTIONS[:2], *more, *_OPTIONS[2:], *own])


def _with_parameters(command: Callable[..., None], parameters: list[inspect.Parameter]) -> Callable[..., None]:
    """typer reads a command's flags from its signature."""
    by_name = [parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY) for parameter in parameters]
    command.__signature__ = inspect.Signature(by_name)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return command


def _parse_assignment(text: str) -> Override:
    key, equals, value = text.partition("=")
    if not equals:
        raise RefusedError(f"--set takes KEY=VALUE, not {text!r}")
    return Override(key.strip(), value, "--set")


_BACKEND_HELP = "Whose launch file to read: automodel (the default) or megatron-bridge. Or set INFERENCE_BACKEND."
_PARAMS_HELP = "A launch file to read instead. CLUSTER_PARAMS stands for it."
_LAUNCH_OPTIONS = [
    _option("backend", str | None, None, "--backend", help=_BACKEND_HELP, metavar="NAME"),
    _option("cluster_params", str | None, None, "--cluster-params", help=_PARAMS_HELP, metavar="FILE"),
    _option("dry_run", bool, False, "--dry-run", help="Print what would run, and change nothing. DRY_RUN=1 does too."),
]


def takes_launch(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command those flags and `launch`. It goes above `takes_job`, as the file may name the config."""

    @functools.wraps(command)
    def with_flags(backend: str | None, cluster_params: str | None, dry_run: bool, **arguments: Any) -> None:
        launch = resolve_launch(backend, cluster_params)
        launch = launch.model_copy(update={"dry_run": dry_run or launch.dry_run})
        with environment.extended(launch.exported):
            command(launch=launch, **arguments)

    return _with_parameters(with_flags, [*_parameters_but_launch(command), *_LAUNCH_OPTIONS])


_FILE_HELP = "A launch file, for its variables and its ranks on a node. CLUSTER_PARAMS does not stand for it here."
_FILE_OPTION = _option("cluster_params", str | None, None, "--cluster-params", help=_FILE_HELP, metavar="FILE")


def may_take_launch(command: Callable[..., None]) -> Callable[..., None]:
    """As `takes_launch`, for a command that asks Slurm for nothing. Without the flag, `launch` is None."""

    @functools.wraps(command)
    def with_flag(cluster_params: str | None, **arguments: Any) -> None:
        launch = resolve_launch(None, cluster_params) if cluster_params else None
        with environment.extended(launch.exported if launch else {}):
            command(launch=launch, **arguments)

    return _with_parameters(with_flag, [*_parameters_but_launch(command), _FILE_OPTION])


def _parameters_but_launch(command: Callable[..., None]) -> list[inspect.Parameter]:
    return [parameter for name, parameter in inspect.signature(command).parameters.items() if name != "launch"]

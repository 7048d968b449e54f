"""The code behind a job's answers. It runs its own copy of avlm. Libraries can't be copied, so it refuses others.

As a program, it records or compares those of the job folder that it is given.
"""

import hashlib
import json
import shutil
import sys
import uuid
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from avlm.config.environment import BRIDGE_ROOT, folder_in
from avlm.config.spec import RunSpec
from avlm.errors import RefusedError
from avlm.inference.common.models import ENTRY_POINT_GROUP
from avlm.launch.slurm.enter import PACKAGE
from avlm.launch.slurm.job_folder import JobFolder
from avlm.runs.files import writing_to
from avlm.runs.job import JobSpec

HOW_TO_GO_ON = "Undo that and submit again with RESUME=1, or submit again without RESUME=1 to answer every row afresh."
# Those that decode a clip, build a prompt or compute the model.
_PACKAGES = (
    "torch", "torchvision", "triton", "transformers", "tokenizers", "accelerate", "safetensors", "av", "numpy",
    "pillow", "jinja2", "num2words", "kernels", "mamba-ssm", "causal-conv1d", "flash-attn", "fla-core",
)  # fmt: skip
_MEGATRON_PACKAGES = ("megatron-bridge", "megatron-core", "transformer-engine")
_ABSENT = "not installed"
_SOURCE_SUFFIXES = (".py", ".jinja", ".js", ".css", ".txt")


def require_same_libraries(job: JobFolder, spec: JobSpec) -> None:
    """The first caller records its own: the submission if it has the job's Python, and otherwise the first node."""
    kinds = {(run.view.video_decoder, run.execution.engine, run.weights.model_name): run for run in spec.runs}
    now = {name: version for run in kinds.values() for name, version in describe_libraries(run).items()}
    if not job.libraries.is_symlink():
        _record(job, now)
    before = json.loads(job.libraries.read_bytes())
    changed = [name for name in before | now if before.get(name) != now.get(name)]
    changes = [f"{name} was {before.get(name, _ABSENT)} and is {now.get(name, _ABSENT)}" for name in changed]
    if changes:
        raise RefusedError(f"the job's libraries have changed: {'; '.join(changes)}. {HOW_TO_GO_ON}")


def _record(job: JobFolder, libraries: dict[str, str]) -> None:
    """Nodes start together. Making a link is atomic on network file systems too, so one of them wins."""
    own = job.path / f".libraries-{uuid.uuid4().hex[:12]}.json"
    with writing_to(job.path, "LOGS_DIR"):
        own.write_text(json.dumps(libraries, indent=2))
        try:
            job.libraries.symlink_to(own.name)
        except FileExistsError:
            own.unlink()


def describe_libraries(spec: RunSpec) -> dict[str, str]:
    """By version, or by content where people edit the code in place. None of them is imported."""
    libraries = {"Python": "{}.{}".format(*sys.version_info), "avlm's code": _digest(source_files())}
    packages = list(_PACKAGES)
    if spec.view.video_decoder == "decord":
        packages.append("decord")
    if spec.execution.engine == "megatron":
        packages += _MEGATRON_PACKAGES
        if root := folder_in(BRIDGE_ROOT):
            sources = [*root.glob("src/megatron/**/*.py"), *root.glob("3rdparty/Megatron-LM/megatron/core/**/*.py")]
            libraries[f"the code in {BRIDGE_ROOT}"] = _digest(sorted(sources))
    for package in packages:
        with suppress(metadata.PackageNotFoundError):
            libraries[package] = metadata.version(package)
    for plug_in in metadata.entry_points(group=ENTRY_POINT_GROUP, name=spec.weights.model_name):
        code = _digest(_files_of(plug_in.module.partition(".")[0]))
        libraries[f"the loader {plug_in.name}"] = f"{plug_in.value} (code {code})"
    return libraries


def _files_of(top_level_module: str) -> list[Path]:
    spec = find_spec(top_level_module)
    if spec and spec.submodule_search_locations:
        return sorted(file for folder in spec.submodule_search_locations for file in Path(folder).rglob("*.py"))
    return [Path(spec.origin)] if spec and spec.origin else []


def _digest(files: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for file in files:
        digest.update(hashlib.sha256(file.read_bytes()).digest())
    return digest.hexdigest()[:12]


def source_files(package: Path = PACKAGE) -> Iterator[Path]:
    """Code and its templates. Users' outputs, logs and launch files lie under avlm/inference too, and are neither."""
    for path in sorted(package.iterdir()):
        if path.name.startswith("."):
            continue
        if path.name.isidentifier() and _is_package(path):
            yield from source_files(path)
        elif path.suffix in _SOURCE_SUFFIXES and path.is_file():
            yield path


def _is_package(path: Path) -> bool:
    try:
        return (path / "__init__.py").is_file()
    except PermissionError:  # another user's logs
        return False


def take_snapshot(folder: Path) -> None:
    """Makes `folder` one from which Python can import avlm."""
    for file in source_files():
        copy = folder / "avlm" / file.relative_to(PACKAGE)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy)


if __name__ == "__main__":
    folder = JobFolder(Path(sys.argv[1]))
    require_same_libraries(folder, JobSpec.model_validate_json(folder.settings.read_bytes()))

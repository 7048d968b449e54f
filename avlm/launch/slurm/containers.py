"""How srun starts a command inside pyxis or Apptainer, and which folders it sees there."""

import hashlib
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from avlm.config.launch import Launch
from avlm.config.resolve import locate
from avlm.console import warn
from avlm.errors import RefusedError
from avlm.launch.slurm import commands

_USUAL_MOUNT = Path("/lustre")
_BREAKS_A_MOUNT_LIST = re.compile(r"""[\s,:"'\\$]""")


@dataclass(frozen=True)
class Container:
    """An image, the runtime that starts it, and the folders that it sees."""

    image: str
    apptainer: str | None  # the program's name; None for pyxis
    mounts: tuple[Path, ...]
    workdir: Path
    has_gpus: bool

    @property
    def image_stamp(self) -> str | None:
        """An image file's size and time, as `stat --format='%s %Y'` prints them. A folder or a name has none."""
        if not Path(self.image).is_file():
            return None
        stat = Path(self.image).stat()
        return f"{stat.st_size} {int(stat.st_mtime)}"

    def srun_arguments(self, name: str | None = None) -> list[str]:
        """What goes between srun's own options and the command."""
        mounts = ",".join(f"{path}:{path}" for path in self.mounts)
        if self.apptainer:
            options = [*(["--nv"] if self.has_gpus else []), f"--bind={mounts}", f"--pwd={self.workdir}"]
            return [self.apptainer, "exec", *options, self.image]
        return [
            f"--container-image={self.image}",
            f"--container-mounts={mounts}",
            f"--container-workdir={self.workdir}",
            *([f"--container-name={name}_{self._digest()}"] if name else []),
        ]

    def _digest(self) -> str:
        """pyxis reuses a container of the same name, whatever image and mounts it is given."""
        return hashlib.sha256(repr((self.image, self.image_stamp, self.mounts)).encode()).hexdigest()[:8]


def choose_container(launch: Launch, workdir: Path, needed: Iterable[Path]) -> Container | None:
    """Refuses a missing image or runtime, which Slurm would report only once the job had started."""
    if launch.container_runtime == "none" or (launch.container_image or "none") == "none":
        if launch.container_runtime in ("pyxis", "apptainer"):
            raise RefusedError(f"{launch.cite('container_runtime')} needs a CONTAINER_IMAGE")
        for field in launch.sources:
            if field.startswith(("container_", "overlay_")) and getattr(launch, field) not in ("none", ()):
                warn(f"{launch.cite(field)} has no effect without a container")
        return None
    image = _find_image(launch)
    for folder in launch.container_mount_host:
        if not folder.exists():
            raise RefusedError(f"{launch.cite('container_mount_host')}: {folder} does not exist")
    hosts = launch.container_mount_host or filter(Path.is_dir, [_USUAL_MOUNT])
    mounts = mounts_for([*hosts, workdir, *needed])
    return Container(image, _find_apptainer(launch, image), mounts, workdir, launch.gpus_per_node > 0)


def _find_image(launch: Launch) -> str:
    image = str(launch.container_image)
    if locate(image).exists():
        return str(locate(image))
    if image.startswith(("/", ".", "~")) or image.endswith((".sqsh", ".sif")):
        raise RefusedError(f"{launch.cite('container_image')} does not exist")
    return image  # in a registry


def _find_apptainer(launch: Launch, image: str) -> str | None:
    """None if the image is for pyxis."""
    runtime = launch.container_runtime
    if runtime == "auto":
        runtime = "apptainer" if image.endswith(".sif") or Path(image).is_dir() else "pyxis"
    if runtime == "pyxis":
        if commands.find_program("srun") and not commands.has_pyxis():  # a dry run needs no Slurm
            raise RefusedError(
                f"{launch.cite('container_image')} needs pyxis, and this cluster's srun has no --container-image. "
                "Set CONTAINER_RUNTIME to apptainer, or to none to run without a container."
            )
        return None
    program = next(filter(commands.find_program, ("apptainer", "singularity")), None)
    if program is None:
        raise RefusedError(
            f"{launch.cite('container_image')} needs Apptainer, and neither apptainer nor singularity is on PATH. "
            "Load its module, or set CONTAINER_RUNTIME to pyxis or none."
        )
    return program


def mounts_for(paths: Iterable[Path]) -> tuple[Path, ...]:
    """The fewest folders that hold these paths and whatever they link to."""
    folders = {_mountable(form) for path in paths for form in (Path(os.path.normpath(path)), path.resolve())}
    return tuple(sorted(folder for folder in folders if folders.isdisjoint(folder.parents)))


def _mountable(path: Path) -> Path:
    """A mount list can't quote a name, so a folder with an awkward one comes in with its parent."""
    folder = next(folder for folder in (path, *path.parents) if not _BREAKS_A_MOUNT_LIST.search(str(folder)))
    if folder == Path("/"):
        raise RefusedError(f"{path} can't be mounted in a container; move it into a folder with a plain name")
    return folder

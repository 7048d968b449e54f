"""The packages that an image lacks. Their wheels are fetched here, on the login node, and `enter` installs them."""

import hashlib
import re
import subprocess
import sys
import tomllib
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Self

from pydantic import BaseModel

from avlm.config.environment import variables
from avlm.config.launch import Launch
from avlm.config.resolve import CHECKOUT_ROOT
from avlm.console import say
from avlm.errors import RefusedError
from avlm.whole_folders import build_once

_FROM_THE_IMAGE = ("torch", "torchvision", "triton")
# Their dependencies would bring a second torch or, for num2words, a package that has no wheel and isn't needed.
_WITHOUT_DEPENDENCIES = ("accelerate", "fla-core", "num2words", "peft")
_GLIBC_MINORS = range(17, 29)


class Overlay(BaseModel):
    """A folder of the packages that an image lacks, and the wheels that fill it."""

    wheels: Path  # shared by all images with this Python and processor
    folder: Path  # what this image needs of them
    python_version: str
    arch: str
    requirements: list[str]
    without_dependencies: list[str]

    @classmethod
    def plan(cls, launch: Launch, image: str, requirements: Sequence[str]) -> Self:
        wanted = sorted(line for line in requirements if _name(line) not in _FROM_THE_IMAGE)
        wheels = _digest(wanted, launch.container_python_version, launch.container_arch)
        stat = Path(image).stat() if Path(image).exists() else None
        installed = _digest(wheels, image, stat and (stat.st_size, int(stat.st_mtime)), launch.job_python)
        return cls(
            wheels=launch.cache_dir / "avlm" / f"wheels-{wheels}",
            folder=launch.cache_dir / "avlm" / f"overlay-{installed}",
            python_version=launch.container_python_version,
            arch=launch.container_arch,
            requirements=[line for line in wanted if _name(line) not in _WITHOUT_DEPENDENCIES],
            without_dependencies=[line for line in wanted if _name(line) in _WITHOUT_DEPENDENCIES],
        )

    def download(self) -> None:
        def fetch(draft: Path) -> None:
            say(f"downloading the wheels for the container's overlay to {self.wheels}; this happens once")
            self._pip_download(draft, self.requirements)
            self._pip_download(draft, ["--no-deps", "pip", *self.without_dependencies])  # an image may have no pip

        build_once(self.wheels, fetch)

    def _pip_download(self, folder: Path, arguments: list[str]) -> None:
        platforms = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in _GLIBC_MINORS)]
        command = [
            *(sys.executable, "-m", "pip", "download", "--quiet", "--disable-pip-version-check"),
            *(f"--dest={folder}", "--only-binary=:all:", f"--python-version={self.python_version}"),
            *(f"--platform={platform}_{self.arch}" for platform in platforms),
        ]
        done = subprocess.run([*command, *arguments], env=variables, capture_output=True, text=True)
        if done.returncode:
            raise RefusedError(
                f"pip could not download the wheels for the container's overlay:\n{done.stderr.strip()}\n"
                "This machine needs pip and a package index. If the image has all that avlm needs, "
                "set CONTAINER_OVERLAY=0."
            )


def own_requirements() -> list[str]:
    """A checkout needn't be installed."""
    project = CHECKOUT_ROOT / "pyproject.toml"
    if project.exists():
        return tomllib.loads(project.read_text(encoding="utf-8"))["project"]["dependencies"]
    return [line for line in metadata.requires("avlm") or [] if "extra ==" not in line]


def _name(requirement: str) -> str:
    return re.split(r"[^\w.-]", requirement)[0].lower().replace("_", "-")


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]

"""Puts links to our scripts in a checkout of the playbooks, and takes them out again. It touches no other file."""

import filecmp
import sys
from pathlib import Path

from avlm.config.resolve import CHECKOUT_ROOT
from avlm.console import warn
from avlm.errors import RefusedError
from avlm.runs.files import publish_text, require_writable, writing_to

PIPELINE = Path("avlm/inference/common/scripts/run_inference_eval_pipeline.sh")
KEPT_AS = ".before-avlm"
_SCRIPTS = ("inference/common/scripts/run_*.sh", "inference/*/slurm/*/*.sh", "evals/scripts/*.sh")
_PYTHON_NOTE = Path("avlm/inference/.avlm-python")  # the scripts read it


def our_scripts() -> list[Path]:
    """By their paths within a checkout."""
    return sorted(path.relative_to(CHECKOUT_ROOT) for name in _SCRIPTS for path in CHECKOUT_ROOT.glob(f"avlm/{name}"))


def link(checkout: Path) -> list[Path]:
    """Returns the links. Run again, it renews them, as after a pull or a move of avlm."""
    scripts = _scripts_in(checkout)
    for script in scripts:
        if _is_theirs(script) and _kept(script).exists() and not filecmp.cmp(script, _kept(script), shallow=False):
            raise RefusedError(f"{script} differs from {_kept(script).name}, which was kept earlier; move one away")
    with writing_to(checkout):
        publish_text(checkout / _PYTHON_NOTE, f"{sys.executable}\n")
        for script in scripts:
            if _is_theirs(script):
                script.replace(_kept(script))
            script.unlink(missing_ok=True)
            script.symlink_to(CHECKOUT_ROOT / script.relative_to(checkout))
    return scripts


def unlink(checkout: Path) -> list[Path]:
    """Returns the scripts that were links."""
    scripts = _scripts_in(checkout)
    links = [script for script in scripts if script.is_symlink() and not _is_theirs(script)]
    with writing_to(checkout):
        for script in links:
            script.unlink()
        for script in scripts:
            if _kept(script).exists() and (not script.exists() or filecmp.cmp(script, _kept(script), shallow=False)):
                _kept(script).replace(script)
            elif _kept(script).exists():
                warn(f"{script} was replaced since it was linked, so {_kept(script).name} stays beside it")
        (checkout / _PYTHON_NOTE).unlink(missing_ok=True)
    return links


def _scripts_in(checkout: Path) -> list[Path]:
    if (checkout / "avlm/__init__.py").exists() or not (checkout / PIPELINE).parent.is_dir():
        raise RefusedError(f"{checkout} is not a checkout of the playbooks; name the folder that holds their avlm/")
    scripts = [checkout / script for script in our_scripts() if (checkout / script).parent.is_dir()]
    for script in scripts:
        if script.parent.samefile(CHECKOUT_ROOT / script.parent.relative_to(checkout)):
            raise RefusedError(f"{script.parent} is avlm's own folder, through a link; remove that link first")
        require_writable(script.parent, "its permissions")
    return scripts


def _kept(script: Path) -> Path:
    return script.with_name(script.name + KEPT_AS)


def _is_theirs(script: Path) -> bool:
    """A link of ours may dangle, once avlm has moved."""
    return script.exists() and not any(
        script.resolve().match(f"avlm/{name}") for name in _SCRIPTS if script.is_symlink()
    )

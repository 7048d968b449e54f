"""What avlm's processes need of the operating system."""

import ctypes
import os
import signal
import sys
from pathlib import Path
from typing import Any

from avlm.config.environment import variables

# Resolved at once: a job imports avlm through a link in /tmp, and a child must not fall back on another copy.
_ROOT = Path(__file__).resolve().parents[1]
_PR_SET_PDEATHSIG = 1


def child_environment(**more: str) -> dict[str, str]:
    """For another Python process, which must import this same copy of avlm whether or not it is installed."""
    if _ROOT.name not in ("site-packages", "dist-packages"):
        more["PYTHONPATH"] = os.pathsep.join(filter(None, [str(_ROOT), variables.get("PYTHONPATH")]))
    return {**variables, **more}


def own_command(*arguments: str) -> list[str]:
    """Runs this same copy of avlm without a PYTHONPATH, which would beat a launch file's and reach the job."""
    start = "import sys; sys.path[0] = sys.argv.pop(1); import avlm.__main__"
    return [sys.executable, "-c", start, str(_ROOT), *arguments]


def end_with_parent(parent_id: int) -> None:
    """Has Linux kill this process when the thread that started it ends, even if it hangs in native code by then."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent_id:  # it died before Linux was asked
        signal.raise_signal(signal.SIGKILL)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def interrupt_on_signals() -> None:
    """Makes a request to terminate end the process as cleanly as Ctrl-C does. A second one ends it at once."""
    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # not under nohup
        numbers.append(signal.SIGHUP)

    def interrupt(*_: object) -> None:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)
        raise KeyboardInterrupt

    for number in numbers:
        signal.signal(number, interrupt)
    repeat_lost_interrupts()


def interrupt_once_on_termination(interruption: BaseException | type[BaseException] = KeyboardInterrupt) -> None:
    """Both Slurm and the parent send SIGTERM. If the second killed a rank, its clips would be blamed for a crash."""

    def interrupt(*_: object) -> None:
        signal.signal(signal.SIGTERM, lambda *_: None)
        raise interruption

    signal.signal(signal.SIGTERM, interrupt)


def repeat_lost_interrupts() -> None:
    """Python drops an interrupt that lands in a `__del__` or a weak reference's callback. This raises it again."""
    sys.unraisablehook = _raise_interrupt_soon


def _raise_interrupt_soon(lost: Any) -> None:
    if not issubclass(kind := lost.exc_type, KeyboardInterrupt):
        sys.__unraisablehook__(lost)
        return

    def interrupt(*_: object) -> None:
        raise kind

    signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, 0.01)

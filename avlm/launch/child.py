"""Calls a function in a child process, for libraries that read the environment themselves. Ours is never written."""

import os
import subprocess
import sys
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection, Pipe
from typing import TypeVar

from avlm.console import console
from avlm.errors import RunError
from avlm.processes import child_environment, end_with_parent, interrupt_on_signals, interrupt_once_on_termination

Result = TypeVar("Result")


def call_in_child(work: Callable[[], Result], more_variables: Mapping[str, str]) -> Result:
    """`work` and its result travel as pickles. An interrupt is passed on, and a kill takes the child along."""
    ours, theirs = Pipe()
    command = [sys.executable, "-P", "-m", __name__, str(theirs.fileno()), str(os.getpid())]
    os.set_inheritable(theirs.fileno(), True)  # as is a shell's <(...), which a setting may name
    environment = child_environment(**more_variables)
    with subprocess.Popen(command, close_fds=False, env=environment, start_new_session=True) as child, ours:
        theirs.close()
        try:
            ours.send((work, console.quiet))
            result = ours.recv()
        except (EOFError, ConnectionError):
            raise RunError(f"avlm's process {child.pid} ended with status {child.wait()}") from None
        except BaseException:
            child.terminate()
            child.wait()
            raise
    if isinstance(result, BaseException):
        raise result
    return result


def call_with(missing: Mapping[str, str], work: Callable[[], Result]) -> Result:
    """In this process, unless that lacks some variables."""
    return call_in_child(work, missing) if missing else work()


def _serve(parent: Connection) -> None:
    try:
        interrupt_on_signals()
        interrupt_once_on_termination()
        work, console.quiet = parent.recv()
        result = work()
    except (RunError, OSError, KeyboardInterrupt) as error:  # those that the parent explains to the user
        result = error
    parent.send(result)


if __name__ == "__main__":
    end_with_parent(int(sys.argv[2]))
    _serve(Connection(int(sys.argv[1])))

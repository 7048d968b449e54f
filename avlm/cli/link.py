import shlex
from pathlib import Path
from typing import Annotated

import typer

from avlm.console import say
from avlm.errors import count


def link(
    checkout: Annotated[Path, typer.Argument(help="The playbooks' checkout: the folder that holds their avlm/.")],
    undo: Annotated[bool, typer.Option("--undo", help="Put the checkout's own scripts back.")] = False,
) -> None:
    """Make the scripts of a checkout of the playbooks, and so its training's watcher, start avlm."""
    from avlm.workflow import link as links

    if undo:
        say(f"{count(len(links.unlink(checkout)), 'link')} removed, and the checkout's own scripts are back")
        return
    for script in links.link(checkout):
        typer.echo(script)
    say(f"These now start avlm. The originals lie beside them, as *{links.KEPT_AS}.")
    say(f"To undo it: avlm link --undo {shlex.quote(str(checkout))}")

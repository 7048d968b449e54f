"""The ports that a test's own processes listen on."""

from contextlib import suppress

import psutil


def listening_under(root):
    """The addresses and ports of a process and its descendants."""
    found = set()
    for process in [root, *root.children(recursive=True)]:
        with suppress(psutil.Error):  # it may have ended
            found |= {tuple(one.laddr) for one in process.net_connections("tcp") if one.status == psutil.CONN_LISTEN}
    return found

"""The driver under the path that Megatron-Bridge's users know. It takes the flags of `avlm run`."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parents[3])  # the checkout, so that it needn't be installed
    from avlm.cli import run_as_driver

    run_as_driver()

"""Stands in for a node's Python, in tests of the job script that need no model.

It records what it was given. Then it fails with STAND_IN_CRASH, agrees on STAND_IN_STATUS, or waits for the stop file.
"""

import json
import os
import sys
import time
from pathlib import Path

start = Path(next(argument for argument in sys.argv if argument.startswith("--start=")).removeprefix("--start="))
node = os.environ["SLURM_PROCID"]
draft = start / f"draft_{os.getpid()}"
draft.write_text(json.dumps({"arguments": sys.argv[1:], "variables": dict(os.environ), "folder": str(Path.cwd())}))
draft.rename(start / f"seen_{os.environ['SLURM_JOB_ID']}_{node}.json")

if "STAND_IN_CRASH" in os.environ and node == "1":
    sys.exit(int(os.environ["STAND_IN_CRASH"]))
status, deadline = os.environ.get("STAND_IN_STATUS"), time.monotonic() + 300
while status is None and ("STAND_IN_IS_DEAF" in os.environ or not (start / "stop").exists()):
    assert time.monotonic() < deadline, "nothing stopped this node"
    time.sleep(0.1)
if node == "0":
    (start / "status").write_text(status or "4")

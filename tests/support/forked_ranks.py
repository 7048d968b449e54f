"""Ranks as real processes around a real store, as torchrun gives them, but forked from one that has imported torch."""

import multiprocessing
import os
import sys
from multiprocessing.connection import wait

import torch
import torch.distributed as dist

from avlm.console import silence
from avlm.errors import RunError
from avlm.inference.common.run_inference import run_inference
from avlm.processes import interrupt_on_signals
from avlm.runs.job import JobSpec

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload([__name__, "avlm.families.omni.loader"])
DEADLINE_SECONDS = 90


def _rank(spec, variables, prepare):
    os.environ.update(variables)
    torch.set_num_threads(1)
    silence()
    interrupt_on_signals()
    try:
        if prepare:
            prepare()
        run_inference(spec if isinstance(spec, JobSpec) else JobSpec.of(spec))
    except RunError as error:
        print(error, file=sys.stderr)
        sys.exit(error.status)
    except KeyboardInterrupt:
        sys.exit(4)


class Launcher:
    """Its store outlives each group of ranks, as torchrun's does over restarts."""

    def __init__(self):
        self._store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        self.processes = []

    def start(self, spec, ranks, prepare=None, nodes=1, **variables):
        """`prepare` is called first in each rank. `ranks` counts those of all `nodes`."""
        variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": self._store.port, "TORCHELASTIC_USE_AGENT_STORE": True}
        variables |= {"WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks // nodes}
        self.processes = []
        for rank in range(ranks):
            node, local_rank = divmod(rank, ranks // nodes)
            place = {"RANK": rank, "LOCAL_RANK": local_rank, "SLURMD_NODENAME": f"n{node + 1}"}
            own = {name: str(value) for name, value in (variables | place).items()}
            self.processes.append(_CONTEXT.Process(target=_rank, args=(spec, own, prepare)))
            self.processes[-1].start()
        return self

    def finish(self):
        """The ranks' exit statuses. After a crash the others are told to end, as torchrun tells them."""
        while running := [process for process in self.processes if process.exitcode is None]:
            if any(process.exitcode not in (None, 0, 2, 4) for process in self.processes):
                for process in running:
                    process.terminate()
                    process.join(DEADLINE_SECONDS)
                    assert process.exitcode is not None, "a rank ignores SIGTERM"
            assert wait([process.sentinel for process in running], DEADLINE_SECONDS), "the ranks hang"
        return [process.exitcode for process in self.processes]

    def close(self):
        for process in self.processes:
            process.kill()

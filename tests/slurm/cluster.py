"""A throw-away Slurm on loopback: two nodes with two fake GPUs each. It has no authentication."""

import ipaddress
import os
import shutil
import socket
import stat
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.support import waiting

PATIENCE_SECONDS = 240  # only a failing test waits this long

CONFIGURATION = """\
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmUser=root
AuthType=auth/none
CredType=cred/none
AuthInfo=cred_expire=5  # a requeued job waits this long
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
SlurmctldLogFile={folder}/controller.log
SlurmdLogFile={folder}/%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1,bf_interval=1,sched_min_interval=0
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
MailProg=/bin/true
KillWait=5
ReturnToService=2
GresTypes=gpu
NodeName=DEFAULT CPUs=16 RealMemory=64000 Gres=gpu:2
NodeName=n1 NodeHostname=localhost NodeAddr=127.0.0.1 Port={ports[1]}
NodeName=n2 NodeHostname=localhost NodeAddr=127.0.0.1 Port={ports[2]}
PartitionName=batch Nodes=ALL Default=YES PriorityTier=2 PreemptMode=OFF
PartitionName=spare Nodes=ALL PriorityTier=1 GraceTime=300
PartitionName=closed Nodes=ALL State=DOWN
"""


def why_slurm_cannot_run():
    if not all(map(shutil.which, ("slurmctld", "slurmd", "sbatch"))):
        return "needs Slurm (apt-get install slurm-wlm)"
    if os.geteuid() != 0:
        return "needs root, to start Slurm"
    try:
        is_private = ipaddress.ip_address(socket.gethostbyname(socket.gethostname())).is_loopback
    except OSError:
        is_private = False
    return None if is_private else "Slurm listens where the host name resolves, and that must be a loopback address"


def wait_until(condition, explain=lambda: ""):
    return waiting.wait_until(condition, PATIENCE_SECONDS, explain, interval=0.1)


class Cluster:
    def __init__(self, folder):
        self.folder = folder
        self.variables = {"SLURM_CONF": str(folder / "slurm.conf")}

    def run(self, *command):
        environment = {"PATH": os.environ["PATH"], **self.variables}
        return subprocess.run(command, env=environment, check=True, capture_output=True, text=True).stdout.strip()

    def state(self, job_id):
        return self.run("squeue", "--noheader", "--states=all", f"--jobs={job_id}", "--format=%T")

    def live_jobs(self):
        return self.run("squeue", "--noheader", "--format=%i").split()

    def clear(self):
        if jobs := self.live_jobs():
            self.run("scancel", "--quiet", *jobs)
        wait_until(lambda: not self.live_jobs())

    @contextmanager
    def with_plugin(self, library):
        listing = self.folder / "plugstack.conf"
        listing.write_text(f"required {library}\n")
        try:
            yield
        finally:
            listing.unlink()


@contextmanager
def running_cluster(folder: Path):
    for number in range(2):  # Slurm sets CUDA_VISIBLE_DEVICES only for character devices
        os.mknod(folder / f"gpu{number}", stat.S_IFCHR | 0o666, os.makedev(1, 3 + 2 * number))
    (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-1]\n")
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    with ExitStack() as held:
        ports = [held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(3)]
    (folder / "slurm.conf").write_text(CONFIGURATION.format(folder=folder, ports=ports))

    cluster = Cluster(folder)
    with ExitStack() as daemons, (folder / "daemons.log").open("w") as log:
        for command in (["slurmctld", "-D", "-c"], ["slurmd", "-D", "-N", "n1"], ["slurmd", "-D", "-N", "n2"]):
            daemon = subprocess.Popen(command, env={**os.environ, **cluster.variables}, stdout=log, stderr=log)
            daemons.enter_context(daemon)
            daemons.callback(daemon.terminate)
        wait_until(
            lambda: cluster.run("sinfo", "--noheader", "--partition=batch", "--states=idle", "--format=%D") == "2",
            (folder / "daemons.log").read_text,
        )
        yield cluster

"""A private Slurm and a private PostgreSQL on loopback, where their programs are installed."""

import getpass
import os
import shutil
import signal
import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
from commands import until

SLURM_CONF = """\
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={folder}/munge.socket,cred_expire=5
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
ReturnToService=2
GresTypes=gpu
NodeName=one NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[1]} CPUs=2
NodeName=two NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[2]} CPUs=2
NodeName=absent NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[3]} Gres=gpu:4 CPUs=8
PartitionName=main Nodes=one,two Default=YES PriorityTier=1
PartitionName=urgent Nodes=one,two PriorityTier=2
PartitionName=gpu Nodes=absent State=DOWN
"""


def _program(name):
    folders = sorted(map(str, Path("/usr/lib/postgresql").glob("*/bin")), reverse=True)
    return shutil.which(name, path=os.pathsep.join([*folders, os.environ["PATH"], "/usr/sbin"]))


_SLURM = ("munged", "mungekey", "slurmctld", "slurmd", "sbatch")
_POSTGRESQL = ("initdb", "postgres", "pg_isready")
INSTALLED = {
    "Slurm": lambda: all(map(_program, _SLURM)),
    "PostgreSQL": lambda: all(map(_program, _POSTGRESQL)),
}


def _free_ports(count):
    with ExitStack() as stack:
        servers = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [server.getsockname()[1] for server in servers]


@contextmanager
def _daemon(folder, *command, **more):
    with Path(folder, "log").open("a") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, cwd=folder, **more)
    try:
        yield process
    except AssertionError:
        print(Path(folder, "log").read_text())
        raise
    finally:
        process.send_signal(signal.SIGINT)  # on SIGTERM, PostgreSQL waits for its clients
        process.wait()


def ask(*command):
    return subprocess.run(command, capture_output=True, text=True).stdout.strip()


@contextmanager
def slurm():
    """Start two nodes of two CPUs. Meanwhile Slurm's commands reach this cluster and no other."""
    munged, mungekey, slurmctld, slurmd, _ = map(_program, _SLURM)
    with ExitStack() as stack:
        folder, user = stack.enter_context(tempfile.TemporaryDirectory()), getpass.getuser()
        host, conf = socket.gethostname().partition(".")[0], Path(folder, "slurm.conf")
        conf.write_text(
            SLURM_CONF.format(host=host, user=user, folder=folder, ports=_free_ports(4))
        )
        stack.enter_context(pytest.MonkeyPatch.context()).setenv("SLURM_CONF", str(conf))
        subprocess.run([mungekey, f"--keyfile={folder}/munge.key"], check=True)
        files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
        munge = [munged, "--foreground", "--force", f"--socket={folder}/munge.socket", *files]
        until(Path(folder, "munge.socket").exists, stack.enter_context(_daemon(folder, *munge)))
        controller = stack.enter_context(_daemon(folder, slurmctld, "-D"))
        for node in ("one", "two"):
            stack.enter_context(_daemon(folder, slurmd, "-D", "-N", node))
        until(lambda: ask("sinfo", "-h", "-p", "main", "-o", "%D %t") == "2 idle", controller, 60)
        try:
            yield
        finally:
            cancel_all()


def cancel_all():
    if jobs := ask("squeue", "-h", "-o", "%i").split():
        ask("scancel", *jobs)
    until(lambda: not ask("squeue", "-h"), seconds=90)


@contextmanager
def postgres():
    """Start a server, and give its URL."""
    initdb, server, is_ready = map(_program, _POSTGRESQL)
    user = {"user": "postgres"} if os.geteuid() == 0 else {}  # it refuses to be root
    with tempfile.TemporaryDirectory() as folder:
        if user:
            shutil.chown(folder, "postgres")
        setup = [initdb, "--auth=trust", "--username=me", "--no-sync", "data"]
        subprocess.run(setup, cwd=folder, check=True, capture_output=True, **user)
        address = ["-h", "127.0.0.1", "-p", str(_free_ports(1)[0])]
        with _daemon(folder, server, "-D", "data", "-k", folder, *address, **user) as process:
            until(lambda: "accepting" in ask(is_ready, *address), process, 60)
            yield f"postgresql+psycopg://me@127.0.0.1:{address[-1]}/postgres"

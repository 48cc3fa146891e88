"""A real Slurm of one node, whose daemons keep their files in a folder and listen on loopback."""

import contextlib
import getpass
import os
import shutil
import socket
import subprocess
import time

import psutil
import pytest

_CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={folder}/munge.socket,cred_expire=15
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
MailProg=/bin/true
ReturnToService=2
SlurmdParameters=config_overrides
NodeName={host} NodeAddr=127.0.0.1 CPUs={cores}
PartitionName=all Nodes=ALL Default=YES State=UP
"""


class Slurm:
    def __init__(self, folder):
        self.environment = os.environ | {"SLURM_CONF": str(folder / "slurm.conf")}
        self.daemons = []

    def __call__(self, *command, **options):
        done = subprocess.run(list(map(str, command)), env=self.environment, text=True, capture_output=True, **options)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def job(self, number):
        fields = self("scontrol", "--oneliner", "show", "job", number).split()
        return dict(field.split("=", 1) for field in fields if "=" in field)

    def until(self, condition, seconds=600):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline and all(daemon.poll() is None for daemon in self.daemons)
            time.sleep(1)


@contextlib.contextmanager
def running_slurm(folder):
    if not all(map(shutil.which, ("munged", "slurmctld", "slurmd", "sbatch"))):
        pytest.skip("needs Debian's slurmctld, slurmd and slurm-client")
    host = socket.gethostname()
    # Slurm binds to what the machine's name resolves to.
    if socket.gethostbyname(host) != "127.0.0.1":
        pytest.skip("needs a machine whose name resolves to 127.0.0.1")
    with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as other:
        ports = [one.getsockname()[1], other.getsockname()[1]]
    for name in ("state", "spool"):
        (folder / name).mkdir(parents=True)
    values = {"host": host.partition(".")[0], "ports": ports, "user": getpass.getuser(), "cores": os.cpu_count()}
    (folder / "slurm.conf").write_text(_CONFIG.format(folder=folder, **values))
    (folder / "munge.key").write_bytes(os.urandom(64))
    (folder / "munge.key").chmod(0o600)
    files = {"socket": "socket", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
    munged = ["munged", "--foreground", "--force", *(f"--{flag}={folder}/munge.{end}" for flag, end in files.items())]
    slurm = Slurm(folder)
    try:
        # In turn, since a node that finds no controller is slow to register again.
        for command, ready in (
            (munged, (folder / "munge.socket").exists),
            (["slurmctld", "-D"], lambda: slurm("sinfo", "--noheader")),
            (["slurmd", "-D"], lambda: slurm("sinfo", "--noheader", "--format=%T") == "idle"),
        ):
            with (folder / f"{command[0]}.log").open("w") as log:
                slurm.daemons.append(psutil.Popen(command, env=slurm.environment, stdout=log, stderr=log))
            slurm.until(ready, 180)
        try:
            yield slurm
        finally:
            slurm("scancel", "--partition=all")
            slurm.until(lambda: not slurm("squeue", "--noheader"), 120)
    finally:
        for daemon in reversed(slurm.daemons):
            daemon.terminate()
            daemon.wait()

"""Real `vllm serve` processes on loopback, started by the command that the preflight names."""

import contextlib
import http.client
import shlex
import socket
import sys
from pathlib import Path

from mm_rl.config.roles import RolloutConfig
from mm_rl.models.assets import find_assets, load_prompt_encoder
from mm_rl.platform.detect import platform_name
from mm_rl.rollout.served.checks import serve_command
from support.commands import Command

_LOOPBACK = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}
_CPU_VARIABLES = {"TORCHDYNAMO_DISABLE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": "1"}
_CPU_ARGUMENTS = ["--kv-cache-memory-bytes", str(2**27), "--block-size", "32", "--skip-mm-profiling"]


class RealServer:
    def __init__(self):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.port = listener.getsockname()[1]
        self.address, self._stack = f"http://127.0.0.1:{self.port}", contextlib.ExitStack()

    def start(self, config, *arguments):
        assets = find_assets(config.model)
        words = shlex.split(
            serve_command(
                RolloutConfig.of(config), assets, load_prompt_encoder(config.model, config.data), "127.0.0.1", self.port
            )
        )
        program, on_cpu = next(n for n, word in enumerate(words) if "=" not in word), platform_name() == "cpu"
        variables = dict(word.split("=") for word in words[:program]) | _LOOPBACK | (_CPU_VARIABLES if on_cpu else {})
        extra = _CPU_ARGUMENTS if on_cpu else ["--gpu-memory-utilization", "0.2"]
        command = [Path(sys.executable).with_name(words[program]), *words[program + 1 :], *extra, *arguments]
        self.command = self._stack.enter_context(Command(*command, **variables))

    def wait(self):
        self.command.until(lambda: self.get("/health") is not None, pause=0.5)

    def close(self):
        """By SIGKILL. It can be started again."""
        self._stack.close()

    def get(self, path):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)) as connection:
            try:
                connection.request("GET", path)
                return connection.getresponse().read().decode()
            except OSError:
                return None

    def count(self, metric, suffix="_total"):
        """One of vLLM's own metrics, since this process started."""
        lines = self.get("/metrics").splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(f"vllm:{metric}{suffix}{{"))

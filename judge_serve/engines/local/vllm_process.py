"""Starts and stops a vLLM server that only the current user can reach."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import httpx

from judge_core.errors import EngineError, InputError
from judge_serve.engines.local.identity import parse_vllm_flags

START_TIMEOUT_SECONDS = 1800
LOG_TAIL_LINES = 25
# If a worker is killed during start-up, vLLM logs this error, and its API server never exits.
ENGINE_DEAD_ERROR = "EngineDeadError"
_NETWORK_FLAGS = ("--host", "--port", "--uds", "--grpc", "--config")


def find_vllm() -> str | None:
    """Return the path of the `vllm` command, which may be in a separate environment."""
    if command := os.environ.get("JUDGESMITH_VLLM"):
        return shutil.which(command)
    return shutil.which("vllm", path=Path(sys.executable).parent) or shutil.which("vllm")


def get_vllm_command(extra_arguments: Sequence[str] = ()) -> str:
    """Return `find_vllm()`. Raise `InputError` without it, or if `extra_arguments` open a port."""
    for flag in parse_vllm_flags(extra_arguments):
        # argparse accepts any unambiguous prefix of a flag.
        if len(flag) > 2 and any(name.startswith(flag) for name in _NETWORK_FLAGS):
            raise InputError(
                f"{flag} could open vLLM's unauthenticated routes to the network. "
                "Use `judge serve`, or start vLLM yourself and pass --vllm-url."
            )
    if command := find_vllm():
        return command
    raise InputError(
        "The `vllm` command was not found. Install it with: pip install vllm\n"
        "If it is in a separate environment, set JUDGESMITH_VLLM to the command's path."
    )


class VllmServer:
    """A `vllm serve` process with `arguments`, on a Unix socket in a private directory."""

    def __init__(self, arguments: Sequence[str]) -> None:
        command = get_vllm_command()
        self._directory = Path(tempfile.mkdtemp(prefix="judgesmith-"))
        self.socket_path = str(self._directory / "vllm.sock")
        watchdog = [sys.executable, "-I", str(Path(__file__).with_name("watchdog.py"))]
        serve = [command, "serve", *arguments, "--uds", self.socket_path]
        with (self._directory / "log").open("wb") as log_file:
            self.process = subprocess.Popen(
                [*watchdog, self._directory, *serve],
                stdin=subprocess.PIPE,
                stdout=log_file,
                stderr=log_file,
                env=build_vllm_environment(Path(command).parent),
                start_new_session=True,
            )

    @property
    def is_alive(self) -> bool:
        """Whether the process is still running."""
        return self.process.poll() is None

    def wait_until_ready(self, client: httpx.Client) -> None:
        """Poll the health route with `client`. Raise `EngineError` on a failure or timeout."""
        deadline = time.monotonic() + START_TIMEOUT_SECONDS
        while self.is_alive and time.monotonic() < deadline:
            with suppress(httpx.TransportError):
                if client.get("/health", timeout=5).is_success:
                    return
            if ENGINE_DEAD_ERROR in self._read_log():
                break
            time.sleep(0.2)
        raise EngineError(f"vLLM did not start. {self.read_log_tail()}")

    def read_log_tail(self) -> str:
        """Return the last lines of the server's log, for an error message."""
        lines = self._read_log().splitlines()
        # The engine's traceback names the cause, but the API server's traceback follows it.
        error_lines = [line for line in lines if " ERROR " in line]
        return "Its log ends:\n" + "\n".join((error_lines or lines)[-LOG_TAIL_LINES:])

    def stop(self) -> None:
        """Terminate the server's process group and delete its directory."""
        with suppress(subprocess.TimeoutExpired):
            self.process.communicate(timeout=30)  # Closes the watchdog's pipe.
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)
        shutil.rmtree(self._directory, ignore_errors=True)

    def _read_log(self) -> str:
        return (self._directory / "log").read_text(errors="replace")


def build_vllm_environment(bin_directory: Path) -> dict[str, str]:
    """Return the environment of a vLLM server whose command is in `bin_directory`."""
    # The FlashInfer sampler is compiled during warm-up, which fails on some machines.
    defaults = {"VLLM_CPU_KVCACHE_SPACE": "2", "VLLM_USE_FLASHINFER_SAMPLER": "0"}
    if sys.platform == "linux":
        # By default a CPU build leaves a core idle, and gloo listens on the external interface.
        defaults |= {
            "VLLM_CPU_OMP_THREADS_BIND": ",".join(map(str, sorted(os.sched_getaffinity(0)))),
            "GLOO_SOCKET_IFNAME": "lo",
            "NCCL_SOCKET_IFNAME": "lo",
        }
    overrides = {
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "PATH": f"{bin_directory}{os.pathsep}{os.environ.get('PATH', '')}",
    }
    return defaults | dict(os.environ) | overrides

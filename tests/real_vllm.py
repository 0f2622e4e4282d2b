"""An external vLLM server on loopback, for tests of `vllm_url`."""

import os
import signal
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

from judge_serve.engines.local.vllm_process import build_vllm_environment

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@contextmanager
def run_vllm_server(command, model):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    arguments = f"--host 127.0.0.1 --port {port} --max-model-len 2048 --enforce-eager".split()
    process = subprocess.Popen(
        [command, "serve", model, *arguments, "--dtype", "float32"],
        env=build_vllm_environment(Path(command).parent),
        start_new_session=True,
    )
    try:
        while process.poll() is None:
            with suppress(httpx.TransportError):
                if httpx.get(f"http://127.0.0.1:{port}/health").is_success:
                    break
            time.sleep(0.5)
        assert process.poll() is None, "vLLM did not start"
        yield f"http://127.0.0.1:{port}"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()

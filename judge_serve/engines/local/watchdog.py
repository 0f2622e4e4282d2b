"""Runs a command and kills its process group when standard input closes.

The parent holds the other end of that pipe, which the kernel closes even after SIGKILL.
Usage: python watchdog.py TEMPORARY_DIRECTORY COMMAND...
"""

import os
import shutil
import signal
import subprocess
import sys
import threading
import time

GRACE_SECONDS = 10


def main(temporary_directory: str, command: list[str]) -> None:
    """Run `command`, and delete `temporary_directory` when the parent exits."""
    child = subprocess.Popen(command, stdin=subprocess.DEVNULL)

    def wait_for_parent() -> None:
        sys.stdin.buffer.read()
        shutil.rmtree(temporary_directory, ignore_errors=True)
        child.terminate()
        time.sleep(GRACE_SECONDS)
        child.kill()

    threading.Thread(target=wait_for_parent, daemon=True).start()
    child.wait()
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])

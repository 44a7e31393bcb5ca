"""Compile a grammar in a child process first, with little time, memory and stack.

llguidance is native code. A small schema can overflow its stack or keep it busy for hours, and neither can be
caught in the process where it happens. A grammar that passes here is safe to compile in the server and in
vLLM. The child runs this file as a script, so it imports nothing of ours.
"""

import os
import resource
import subprocess
import sys
import threading
from math import ceil

from llguidance import LLMatcher, LLTokenizer

SECONDS = 3
MEMORY_BYTES = 2**30
_FREE_SECONDS = 0.01  # of each trial: the fork costs about that, and a request may have hundreds of tools
_STACK_BYTES = 3 * 2**19  # a thread usually has 8 MiB, and at least 2


class Trials:
    """The trials of one request. Together they get `SECONDS` of CPU time."""

    _lock = threading.Lock()
    _process: subprocess.Popen[bytes] | None = None  # it ends when this process closes its stdin

    def __init__(self) -> None:
        self._seconds = float(SECONDS)

    def passes(self, grammar: str) -> bool:
        """Whether it compiles, or is refused, within the limits. It must be one line."""
        with self._lock:
            if self._seconds <= 0:
                return False
            if (process := Trials._process) is None or process.poll() is not None:
                process = Trials._process = subprocess.Popen(
                    [sys.executable, "-P", __file__],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    start_new_session=True,  # away from the terminal's SIGHUP
                )
            assert process.stdin and process.stdout
            process.stdin.write(f"{ceil(self._seconds)} {grammar}\n".encode())
            process.stdin.flush()
            status, seconds = process.stdout.readline().split()
            self._seconds -= max(0, float(seconds) - _FREE_SECONDS)
            return int(status) == 0


def _run_trials() -> None:
    tokenizer = LLTokenizer("byte")
    threading.stack_size(_STACK_BYTES)
    for line in sys.stdin.buffer:
        seconds, _, grammar = line.decode().partition(" ")
        if not (child := os.fork()):
            _compile(tokenizer, grammar, int(seconds))
            os._exit(0)
        _, status, usage = os.wait4(child, 0)
        print(status, usage.ru_utime + usage.ru_stime, flush=True)


def _compile(tokenizer: LLTokenizer, grammar: str, seconds: int) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # a crash is an answer, and no news for the server's log
    limits = {resource.RLIMIT_CORE: 0, resource.RLIMIT_CPU: seconds}
    if sys.platform == "linux":  # macOS has no such limit
        limits[resource.RLIMIT_AS] = MEMORY_BYTES
    for kind, most in limits.items():
        hard = resource.getrlimit(kind)[1]
        resource.setrlimit(kind, (most if hard == resource.RLIM_INFINITY else min(most, hard),) * 2)
    thread = threading.Thread(target=lambda: LLMatcher(tokenizer, grammar, log_level=0).compute_bitmask())
    thread.start()
    thread.join()


if __name__ == "__main__":
    _run_trials()

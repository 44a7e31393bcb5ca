"""Time whole commands in turns, and print how long each one is silent.

python -m benchmarks.commands "COMMAND" "OTHER COMMAND" ...
"""

import shlex
import statistics
import subprocess
import sys
import time

_ROUNDS = 5


def run(command: str) -> tuple[float, float]:
    """The seconds until its first output, and until its end."""
    started = time.perf_counter()
    with subprocess.Popen(shlex.split(command), stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        assert process.stdout is not None
        output, silent = process.stdout.read(1), time.perf_counter() - started
        output += process.stdout.read()
    if process.returncode:
        raise SystemExit(f"{command} failed:\n{output.decode(errors='replace')}")
    return silent, time.perf_counter() - started


def main(commands: list[str]) -> None:
    _warm_up, *rounds = ([run(command) for command in commands] for _ in range(1 + _ROUNDS))
    for command, own in zip(commands, zip(*rounds, strict=True), strict=True):
        silent, whole = map(statistics.median, zip(*own, strict=True))
        print(f"{whole:.2f} s, silent for {silent:.2f} s: {command}")


if __name__ == "__main__":
    main(sys.argv[1:])

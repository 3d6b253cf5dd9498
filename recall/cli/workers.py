"""Running a job in processes of its own: one for each rank, or one that keeps a sweep's jobs apart.

A worker's standard input is a line to its supervisor: the request comes down it, an error goes back up, and
a worker whose line goes dead exits, so that none outlives a killed supervisor.
"""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack
from dataclasses import asdict

import torch

from recall.cli.plugins import make_plugins
from recall.jobs.dispatch import Request, Tell, exit_status, run_job
from recall.runs.context import Launch
from recall.training.stop import SIGNALS

_GRACE_SECONDS = 30.0  # for the other ranks, once one has failed
_LONGEST_MESSAGE = 2**16
_WORKER = f"from {__name__} import work; work()"


def _rank_environments(count: int) -> list[dict[str, str]]:
    """Returns the variables that torchrun would set, with all traffic on the loopback interface."""
    if count == 1:
        return [{}]
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    shared = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "WORLD_SIZE": str(count),
        "GROUP_RANK": "0",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "OMP_NUM_THREADS": str(max(torch.get_num_threads() // count, 1)),
    }
    return [shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(count)]


def supervise(request: Request, count: int, tell: Tell) -> int:
    """Returns the first failing worker's exit status, or 0. A message that several give is printed once."""
    workers: list[subprocess.Popen[bytes]] = []
    lines: list[socket.socket] = []
    forwarded: list[int] = []

    def forward(number: int, frame: object) -> None:
        forwarded.append(128 + number)
        for worker in workers:
            worker.send_signal(number)

    with ExitStack() as cleanup:
        for number in SIGNALS:
            cleanup.callback(signal.signal, number, signal.signal(number, forward))
        for environment in _rank_environments(count):
            ours, theirs = socket.socketpair()
            lines.append(cleanup.enter_context(ours))
            with theirs:  # a session of its own: a terminal's Ctrl-C must reach it once, through us
                command, variables = [sys.executable, "-c", _WORKER], os.environ | environment
                worker = subprocess.Popen(command, stdin=theirs.fileno(), env=variables, start_new_session=True)
            workers.append(cleanup.enter_context(worker))
            cleanup.callback(worker.kill)
        for line in lines:
            line.sendall(json.dumps([asdict(request), [*map(str, sys.path)]]).encode() + b"\n")
        status = _wait(workers)
        for message in filter(None, dict.fromkeys(map(_last_words, lines))):
            tell(message)
        return status or max(forwarded, default=0)  # a sweep stops even if this job was all but done


def _last_words(line: socket.socket) -> str:
    try:
        return os.fsdecode(line.recv(_LONGEST_MESSAGE, socket.MSG_DONTWAIT))
    except OSError:  # still running, or it died before it had read the request
        return ""


def _wait(workers: list["subprocess.Popen[bytes]"]) -> int:
    failure, deadline = 0, float("inf")
    while time.monotonic() < deadline:
        codes = [worker.poll() for worker in workers]
        if not failure and (failure := next(filter(None, codes), 0)):
            deadline = time.monotonic() + _GRACE_SECONDS
        if None not in codes:
            break
        time.sleep(0.05)
    return failure if failure >= 0 else 128 - failure


def _exit_with_supervisor() -> None:
    os.read(0, 1)
    os._exit(1)


def work() -> None:
    """Runs, in a worker, the job that its supervisor sends."""
    received, sys.path[:] = json.loads(sys.stdin.readline())  # the user's own callbacks are found as they were
    request = Request(received["config"], Launch(**received["launch"]))
    threading.Thread(target=_exit_with_supervisor, daemon=True).start()
    sys.exit(
        exit_status(
            lambda: run_job(request, make_plugins(request.config)), lambda message: os.write(0, os.fsencode(message))
        )
    )

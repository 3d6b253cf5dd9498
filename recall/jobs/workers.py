"""Running a job in processes of its own: one for each rank, or one that keeps a sweep's jobs apart.

The supervisor sends each worker its request on a pipe and keeps the pipe open, so that a worker whose
supervisor was killed exits too.
"""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from dataclasses import asdict

import torch

from recall.jobs.dispatch import Request, exit_status, run_job
from recall.training.stop import SIGNALS

_GRACE_SECONDS = 30.0  # for the other ranks, once one has failed


def _rank_environments(count: int) -> list[dict[str, str]]:
    """What torchrun would set, with all traffic on the loopback interface."""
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


def supervise(request: Request, count: int) -> int:
    """Returns the first failing worker's exit status, or 0."""
    workers: list[subprocess.Popen[bytes]] = []

    def forward(number: int, frame: object) -> None:
        for worker in workers:
            worker.send_signal(number)

    previous = {number: signal.signal(number, forward) for number in SIGNALS}
    try:
        for environment in _rank_environments(count):
            # A session of its own: a terminal's Ctrl-C must reach it once, through us.
            worker = subprocess.Popen(
                [sys.executable, "-m", __name__],
                stdin=subprocess.PIPE,
                bufsize=0,
                env=os.environ | environment,
                start_new_session=True,
            )
            workers.append(worker)
        for worker in workers:
            os.write(worker.stdin.fileno(), json.dumps(asdict(request)).encode() + b"\n")  # type: ignore[union-attr]
        return _wait(workers)
    finally:
        for worker in workers:
            with worker:
                worker.kill()
        for number, handler in previous.items():
            signal.signal(number, handler)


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


if __name__ == "__main__":
    received = Request(**json.loads(sys.stdin.readline()))
    threading.Thread(target=_exit_with_supervisor, daemon=True).start()
    sys.exit(exit_status(lambda: run_job(received)))

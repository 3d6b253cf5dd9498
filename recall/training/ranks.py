"""The processes that share a job, and the few things that they say to each other."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from lightning.pytorch.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)
from torch import Tensor

from recall.errors import InputError, RecallError
from recall.models.base import checked_device

S = TypeVar("S")
T = TypeVar("T")

_PATIENCE = timedelta(hours=6)  # the others wait while rank 0 calibrates or hashes a large base


def external_launcher() -> ClusterEnvironment | None:
    """Returns torchrun or SLURM, if one of them started this process as one of several."""
    if {"RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
        return TorchElasticEnvironment()
    if int(os.environ.get("SLURM_NTASKS", "1")) > 1 and SLURMEnvironment.detect():
        return SLURMEnvironment(auto_requeue=False)
    return None


@dataclass(frozen=True)
class Ranks:
    device: torch.device
    environment: ClusterEnvironment
    rank: int = 0
    size: int = 1

    @classmethod
    def alone(cls, device: torch.device) -> "Ranks":
        return cls(device, LightningEnvironment())

    @property
    def is_rank0(self) -> bool:
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Returns every rank's value, in the order of the ranks."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value)
        return values

    def on_rank0(self, work: Callable[[], T]) -> T:
        """Rank 0 does the work. Every rank gets its result, or raises its error."""
        if self.size == 1:
            return work()
        result: Any = None
        try:
            result = work() if self.is_rank0 else None
        except RecallError as error:
            result = error
        result = self.gather(result)[0]
        if isinstance(result, RecallError):
            raise result
        return result

    def largest(self, value: int) -> int:
        if self.size == 1:
            return value
        tensor = torch.tensor(value, device=self.device)
        dist.all_reduce(tensor, dist.ReduceOp.MAX)
        return int(tensor)

    def total(self, *counts: int) -> list[int]:
        if self.size == 1:
            return list(counts)
        tensor = torch.tensor(counts, device=self.device)
        dist.all_reduce(tensor)
        return tensor.tolist()

    def deal(self, work: Callable[[S], T], items: Sequence[S]) -> list[T]:
        """The ranks take whole items in turn, so the results are the same for any number of them."""
        gathered = self.gather([work(item) for item in items[self.rank :: self.size]])
        return [gathered[index % self.size][index // self.size] for index in range(len(items))]

    def average(self, tensors: list[Tensor]) -> None:
        """Averages over the ranks, in place and through one buffer.

        DDP's own buckets are laid out anew after a process's first step,
        so the order of their sums would differ between a resumed run and an unbroken one."""
        if self.size > 1:
            flat = torch.cat([tensor.flatten() for tensor in tensors])
            dist.all_reduce(flat)
            for tensor, mean in zip(tensors, (flat / self.size).split([t.numel() for t in tensors]), strict=True):
                tensor.copy_(mean.view_as(tensor))


@contextmanager
def join(device_type: str, devices: int, nodes: int) -> Iterator[Ranks]:
    cluster = external_launcher()
    started = cluster.world_size() if cluster else 1
    if started != devices * nodes:
        raise InputError(
            f"{started} process(es) were started, but trainer.devices={devices} and trainer.num_nodes={nodes} "
            f"need {devices * nodes}; several nodes need torchrun or SLURM"
        )
    device = checked_device("cpu" if device_type == "cpu" else f"cuda:{cluster.local_rank() if cluster else 0}")
    if cluster is None or started == 1:
        yield Ranks.alone(device)
        return
    if device.type == "cuda":
        torch.cuda.set_device(device)
    os.environ.update(MASTER_ADDR=cluster.main_address, MASTER_PORT=str(cluster.main_port))
    backend = "gloo" if device.type == "cpu" else "nccl"
    dist.init_process_group(backend, rank=cluster.global_rank(), world_size=started, timeout=_PATIENCE)
    try:
        yield Ranks(device, cluster, cluster.global_rank(), started)
    finally:
        dist.destroy_process_group()

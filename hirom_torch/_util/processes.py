"""This process's place among those that torchrun, SLURM or Lightning started."""

import os
from typing import NamedTuple


class Launch(NamedTuple):
    rank: int
    per_node: int
    nodes: int

    @property
    def processes(self) -> int:
        return self.per_node * self.nodes


def launch() -> Launch | None:
    """None unless torchrun or SLURM has started the processes."""
    if per_node := _number("LOCAL_WORLD_SIZE"):
        return Launch(_number("RANK"), per_node, _number("WORLD_SIZE") // per_node)

    # By these job names Lightning, too, knows a shell within an allocation.
    if _number("SLURM_NTASKS") > 1 and os.environ.get("SLURM_JOB_NAME") not in ("bash", "interactive"):
        tasks = _number("SLURM_NTASKS")
        nodes = _number("SLURM_NNODES") or _number("SLURM_JOB_NUM_NODES") or 1
        per_node = _number("SLURM_NTASKS_PER_NODE") or tasks // nodes
        return Launch(_number("SLURM_PROCID"), per_node, tasks // per_node)
    return None


def local_rank() -> int:
    return _number("LOCAL_RANK") or _number("SLURM_LOCALID")


def is_first_process() -> bool:
    return not any(map(_number, ("RANK", "LOCAL_RANK", "NODE_RANK", "SLURM_PROCID")))


def _number(name: str) -> int:
    text = os.environ.get(name, "")
    return int(text) if text.isdecimal() else 0

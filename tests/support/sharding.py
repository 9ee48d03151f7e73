"""FSDP2, from wherever this torch keeps it."""

from torch.distributed.device_mesh import init_device_mesh

try:
    from torch.distributed.fsdp import fully_shard
except ImportError:  # before torch 2.6
    from torch.distributed._composable.fsdp import fully_shard

__all__ = ["fully_shard", "init_device_mesh"]

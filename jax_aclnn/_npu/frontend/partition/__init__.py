"""Turn a program for several devices into the one that each of them runs."""

from jax_aclnn._npu.frontend.partition.devices import Partitioned, partition

__all__ = ["Partitioned", "partition"]

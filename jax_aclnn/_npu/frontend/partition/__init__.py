"""Turn a program for several devices into the one that each of them runs."""

from jax_aclnn._npu.frontend.partition.devices import Partitioned, Placement, partition, place

__all__ = ["Partitioned", "Placement", "partition", "place"]

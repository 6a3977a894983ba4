"""The `npu` platform: a PJRT plugin, and the compiler from StableHLO to aclnn launches."""

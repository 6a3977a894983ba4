"""Count what decides the time of whole training steps on the npu platform."""

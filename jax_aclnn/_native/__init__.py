"""The compiled handler and emulator, and their C interface."""

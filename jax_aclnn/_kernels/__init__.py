"""From a kernel declaration to an XLA FFI custom call."""

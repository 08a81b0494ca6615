"""Compiles at the first call: an op by itself, or a function under `kernmill.jit`."""

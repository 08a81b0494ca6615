"""Looks at machine code. Each module has `instructions`, as `runner.instructions_in` describes."""

"""From a placed `Graph` to MLIR, machine code and a launch plan."""

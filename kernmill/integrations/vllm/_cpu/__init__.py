"""vLLM on a CPU, with neither its C++ extension nor Triton."""

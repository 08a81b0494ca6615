"""vLLM on kernmill, beside vLLM on its own kernels."""

"""vLLM on an NVIDIA GPU, with none of its compiled extensions."""

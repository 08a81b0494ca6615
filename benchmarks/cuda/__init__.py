"""kernmill against its peers on one NVIDIA GPU: `python -m benchmarks.cuda`."""

"""kernmill against other CPU libraries: `python -m benchmarks.cpu`."""

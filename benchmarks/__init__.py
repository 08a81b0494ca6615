"""Benchmarks of kernmill against other libraries."""

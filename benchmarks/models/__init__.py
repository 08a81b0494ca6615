"""Whole models of transformers, stock and accelerated."""

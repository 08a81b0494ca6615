"""Devices, and the drivers that reach them."""

"""Runs a GPU artifact on the host, under AddressSanitizer.

The artifact's own kernel source is compiled by g++, with the target's instructions supplied by a
machine of fibers, and its own launch plan is replayed.
"""

from kernmill._emulator.build import Failure, obstacle
from kernmill._emulator.replay import lacks, run

__all__ = ["Failure", "lacks", "obstacle", "run"]

from kernmill._emulator import *  # noqa: F403

"""Work for conform's processes, which import this module and so start quickly."""

import os
import signal
import time
from dataclasses import replace


def work(cell):
    if cell.case == "crash":
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(3600 * (cell.case == "hang"))
    return replace(cell, status="ran")

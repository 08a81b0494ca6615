"""These tests run real vLLM, in the environment of `make test-vllm`. No other collects them."""

import os
from importlib.util import find_spec

if not find_spec("vllm"):
    collect_ignore_glob = ["test_*.py"]
else:
    os.environ |= {"KERNMILL_VLLM": "1", "VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"}
    os.environ |= {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # A new process imports for half a minute.

"""Hugging Face's transformers on kernmill."""

from kernmill.integrations.transformers import _old_pickles  # noqa: F401
from kernmill.integrations.transformers._accelerate import accelerate
from kernmill.integrations.transformers._loading import from_pretrained
from kernmill.integrations.transformers._report import Report

__all__ = ["Report", "accelerate", "from_pretrained"]

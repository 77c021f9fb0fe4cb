"""Running out of memory, and giving it back."""

import ctypes
import gc
import sys
from contextlib import suppress

import torch


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(
        words in str(error) for words in ("out of memory", "can't allocate memory")
    )


def peak_gb(device: torch.device) -> float:
    """Of this process so far: on its GPU, or else in main memory."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 1e9
    with suppress(ImportError):
        import resource

        unit = 1 if sys.platform == "darwin" else 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9
    return 0.0


def trim_heap() -> None:
    """glibc keeps freed memory in pieces that the next phase, with other sizes, cannot reuse."""
    with suppress(OSError, AttributeError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)


def release_all() -> None:
    """Call it outside the `except` block, whose traceback holds the activations."""
    gc.collect()
    trim_heap()
    if torch.cuda.is_available():
        torch.cuda.empty_cache()

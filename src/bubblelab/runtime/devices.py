"""Where ranks compute and how they talk. The CUDA branches have never run on a GPU; see docs/gpus.md."""

import os
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

_device = torch.device("cpu")


@dataclass(frozen=True)
class Hardware:
    backend: str
    gpus: int = 0  # 0 means the CPU

    def __str__(self) -> str:
        if not self.gpus:
            return "the CPU (gloo)"
        return "GPUs (NCCL)" if self.backend == "nccl" else "shared GPUs (gloo, through the host)"


def choose(wanted: str, ranks: int) -> Hardware:
    """NCCL needs a GPU for each of this machine's `ranks`. With fewer, only asking for "cuda" shares them."""
    wanted = os.environ.get("BUBBLELAB_DEVICE", "auto") if wanted == "auto" else str(wanted)
    if wanted not in ("auto", "cpu", "cuda"):
        raise ValueError(f"device must be 'auto', 'cpu' or 'cuda'; got {wanted!r}.")
    gpus = 0 if wanted == "cpu" else torch.cuda.device_count()
    if gpus >= ranks and dist.is_nccl_available():
        return Hardware("nccl", gpus)
    if wanted == "cuda" and not gpus:
        raise ValueError("device='cuda' needs a GPU, and this PyTorch sees none; use device='cpu'.")
    return Hardware("gloo", gpus if wanted == "cuda" else 0)


def join_group(hardware: Hardware, local_rank: int, **rendezvous: Any) -> None:
    """Take this rank's device and, unless that is done already, join the default process group."""
    global _device
    _device = torch.device("cuda", local_rank % hardware.gpus) if hardware.gpus else torch.device("cpu")
    if hardware.gpus:
        torch.cuda.set_device(_device)
    if not dist.is_initialized():
        device_id = _device if hardware.backend == "nccl" else None
        dist.init_process_group(hardware.backend, device_id=device_id, **rendezvous)


def device() -> torch.device:
    """The device of the rank that calls this; outside a rank, the CPU."""
    return _device


def autocast_to(dtype: torch.dtype | None) -> AbstractContextManager[object]:
    """torch.autocast on this rank's device; with None, nothing."""
    return torch.autocast(device().type, dtype) if dtype else nullcontext()


def current_hardware() -> Hardware:
    backend = "nccl" if dist.is_initialized() and "nccl" in dist.get_backend() else "gloo"
    return Hardware(backend, torch.cuda.device_count() if _device.type == "cuda" else 0)

"""The C++ back end."""

import torch


def describe(device: torch.device) -> str:
    return "cpu"

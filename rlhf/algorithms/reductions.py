"""A reduction is a weight a token, made once an update so that no split can change it."""

import torch
from torch import Tensor


def reduction_weights(
    reduction: str, mask: Tensor, max_seq_len: int, dtype: torch.dtype = torch.float32
) -> Tensor:
    """`mask` covers the whole update; rows with no trained token still count as rows."""
    trained = mask.to(dtype)
    rows = max(len(mask), 1)
    divisors: dict[str, Tensor | int] = {
        "token_mean": trained.sum().clamp(min=1),
        "sequence_mean": rows * trained.sum(-1, keepdim=True).clamp(min=1),
        "seq_mean_token_sum_norm": rows * max_seq_len,
    }
    return trained / divisors[reduction]

"""The load-balancing loss of mixture-of-experts models."""

from collections.abc import Sequence

import torch
from torch import Tensor


def balance_loss(router_logits: Sequence[Tensor], top_k: int, rows: Sequence[Tensor]) -> Tensor:
    """A value a row: E * sum over experts of (share of tokens sent) * (mean probability).

    `router_logits` is [tokens, experts] a layer, and `rows` lists each row's tokens. Shares are
    taken within a row, not a pass, so that no split can change the loss.
    """
    probabilities = torch.stack(list(router_logits)).float().softmax(-1)
    sent = torch.zeros_like(probabilities).scatter(-1, probabilities.topk(top_k).indices, 1.0)
    sent, probabilities = sent.mean(0), probabilities.mean(0)
    products = [sent[row].mean(0) @ probabilities[row].mean(0) for row in rows]
    return sent.shape[-1] * torch.stack(products)

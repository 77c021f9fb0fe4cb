"""Scorers turn a batch into numbers a token: a policy's log-probs, or a critic's values."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from rlhf.errors import ModelError
from rlhf.models.attention import run_with_layout
from rlhf.models.head import Head
from rlhf.models.packing import PackedRow
from rlhf.models.patching import replaced_forwards
from rlhf.models.probe import Plan, autocast
from rlhf.models.products import training_products
from rlhf.types import Batch, Completion, Group, TokenScores, pad


class Scorer(nn.Module):
    """Runs a transformer over a batch and keeps the state before each scored token.

    The model stays in evaluation mode: with dropout, two passes over the same tokens would
    disagree, and every ratio and KL would be noise.
    """

    def __init__(self, body: nn.Module, plan: Plan) -> None:
        super().__init__()
        self.body, self.plan = body, plan

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @contextmanager
    def running(self, *, recompute: bool = False) -> Iterator[None]:
        """Set the model up for a series of passes, their backward passes included."""
        self.eval()
        forwards = dict(training_products(self, self.plan.dtype))
        if recompute:
            layers = [one for one in self.modules() if isinstance(one, GradientCheckpointingLayer)]
            if not layers:
                raise ModelError(f"{type(self.body).__name__} has no gradient_checkpointing.")
            # transformers' own switch works only in training mode.
            forwards |= {
                one: partial(checkpoint, one.forward, use_reentrant=False) for one in layers
            }
        with replaced_forwards(forwards):
            yield

    def states(self, batch: Batch) -> Tensor:
        """[scored tokens, width], in the order of `batch.mask`'s true entries."""
        sequences, places = [], []
        for prompt, completion, mask in zip(
            batch.prompts, batch.completions, batch.mask.cpu(), strict=True
        ):
            scored = mask.nonzero()[:, 0]
            # Nothing that is scored depends on the last scored token, or on those after it.
            sequences.append(prompt + completion.ids[: int(scored[-1]) if len(scored) else 0])
            places.append(scored + len(prompt) - 1)
        if self.plan.packed:
            row = PackedRow(sequences, self.device)
            hidden = run_with_layout(self.body, row.ids, row.positions, row)[0]
            wanted = [path[place] for path, place in zip(row.paths, places, strict=True)]
        else:
            hidden = self._padded(sequences).flatten(0, 1)
            width = max(map(len, sequences))
            wanted = [number * width + place for number, place in enumerate(places)]
        return hidden.index_select(0, torch.cat(wanted).to(self.device))

    @torch.no_grad()
    def embed(self, prompts: list[list[int]]) -> Tensor:
        """Each prompt's mean state, as a unit vector."""
        batches = [
            Batch.of([Group(prompt[:1], [Completion([*prompt[1:], 0])])]) for prompt in prompts
        ]
        with autocast(self.device, self.plan.dtype):
            means = [self.states(batch).float().mean(0) for batch in batches]
        return nn.functional.normalize(torch.stack(means)).cpu()

    def _padded(self, sequences: list[list[int]]) -> Tensor:
        # Padding on the right comes after everything scored, so no causal layer can see it.
        output = self.body(
            input_ids=pad(sequences, torch.long).to(self.device),
            attention_mask=pad([[1] * len(one) for one in sequences], torch.long).to(self.device),
            use_cache=False,
        )
        return output.last_hidden_state if self.plan.chunked_head else output.logits


def _spread(values: Tensor, mask: Tensor) -> Tensor:
    return values.new_zeros(mask.shape).masked_scatter(mask.to(values.device), values)


class PolicyScorer(Scorer):
    def __init__(
        self, model: Any, plan: Plan, temperature: float = 1.0, with_entropy: bool = False
    ) -> None:
        super().__init__(model.base_model if plan.chunked_head else model, plan)
        self.head = Head(model, takes_logits=not plan.chunked_head)
        self.temperature, self.with_entropy = temperature, with_entropy

    def forward(self, batch: Batch) -> TokenScores:
        ids = pad([completion.ids for completion in batch.completions], torch.long)
        targets = ids[batch.mask.cpu()].to(self.device)
        with_entropy = self.with_entropy and torch.is_grad_enabled()
        with autocast(self.device, self.plan.dtype):
            scores = self.head.score(self.states(batch), targets, self.temperature, with_entropy)
        return TokenScores(
            log_probs=_spread(scores[:, 0], batch.mask),
            entropy=_spread(scores[:, 1], batch.mask) if with_entropy else None,
        )


class ValueScorer(Scorer):
    """A critic, or a reward model in training."""

    def __init__(self, body: nn.Module, head: nn.Module, plan: Plan) -> None:
        super().__init__(body, plan)
        self.head = head

    def forward(self, batch: Batch) -> TokenScores:
        with autocast(self.device, self.plan.dtype):
            states = self.states(batch)
        return TokenScores(values=_spread(self.head(states.float())[:, 0], batch.mask))

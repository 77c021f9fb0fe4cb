"""Token-by-token decoding of rows of unequal length, with a cache that rows join and leave."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from rlhf.models.attention import Kernel, as_bias, run_with_layout
from rlhf.models.packing import PackedRow
from rlhf.models.patching import replaced_forwards
from rlhf.models.probe import autocast
from rlhf.models.products import decoding_products
from rlhf.models.scorer import PolicyScorer

_HEADROOM = 64  # tokens allocated beyond the longest row, so that the cache seldom moves


class _Cache:
    """Keys and values a layer, [rows, heads, tokens, size]. The live rows come first."""

    def __init__(self) -> None:
        self.lengths: list[int] = []
        self.layers: list[list[Tensor]] = []

    def store(self, layer: int, rows: Tensor, places: Tensor, *states: Tensor) -> list[Tensor]:
        """Write keys and values, [tokens, heads, size] each; return the live part of both."""
        count, longest = len(self.lengths), max(self.lengths)
        if layer == len(self.layers):
            self.layers.append([one.new_zeros(0, one.shape[1], 0, one.shape[2]) for one in states])
        stores = self.layers[layer]
        for number, (store, new) in enumerate(zip(stores, states, strict=True)):
            if store.shape[0] < count or store.shape[2] < longest:
                room = longest + max(_HEADROOM, longest // 4)
                kept = store[:count, :, :longest]
                store = stores[number] = new.new_zeros(count, new.shape[1], room, new.shape[2])
                store[: len(kept), :, : kept.shape[2]] = kept
            store[rows, :, places] = new
        return [store[:count, :, :longest] for store in stores]

    def move(self, source: int, target: int) -> None:
        length = self.lengths[target] = self.lengths[source]
        for stores in self.layers:
            for store in stores:
                store[target, :, :length] = store[source, :, :length]


class _Prefill(PackedRow):
    """Computes each distinct prompt once, and gives every row its copy of the result."""

    def __init__(self, cache: _Cache, prompts: Sequence[list[int]], device: torch.device) -> None:
        super().__init__(prompts, device)
        lengths = torch.tensor([len(prompt) for prompt in prompts])
        rows = len(cache.lengths) + torch.arange(len(prompts))
        self.rows = rows.repeat_interleave(lengths).to(device)
        self.sources = torch.cat(self.paths).to(device)
        self.places = self.positions[0, self.sources]
        self.cache, self.layer = cache, 0
        cache.lengths += lengths.tolist()

    def attend(self, kernel: Kernel, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        states = (one[0].transpose(0, 1)[self.sources] for one in (key, value))
        self.cache.store(self.layer, self.rows, self.places, *states)
        self.layer += 1
        return super().attend(kernel, query, key, value)


class _Step:
    """One new token a row."""

    def __init__(self, cache: _Cache, device: torch.device) -> None:
        self.positions = torch.tensor(cache.lengths, device=device)
        self.rows = torch.arange(len(cache.lengths), device=device)
        self.cache, self.layer = cache, 0
        self.biases: dict[int | None, Tensor] = {}
        cache.lengths = [length + 1 for length in cache.lengths]

    def attend(self, kernel: Kernel, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        keys, values = self.cache.store(
            self.layer, self.rows, self.positions, key[:, :, 0], value[:, :, 0]
        )
        self.layer += 1
        if kernel.window not in self.biases:
            age = self.positions[:, None] - torch.arange(keys.shape[2], device=keys.device)
            visible = (age >= 0) & (age < (kernel.window or keys.shape[2]))
            self.biases[kernel.window] = as_bias(visible[:, None, None], query)
        # Query heads that share a key head become that head's tokens, so keys are read once.
        folded = query.reshape(len(query), keys.shape[1], -1, query.shape[-1])
        output = kernel(folded, keys, values, self.biases[kernel.window])
        return output.reshape(*query.shape[:3], -1)


class Decoder:
    """Each method that runs the model returns the next token's logits, a row each."""

    def __init__(self, scorer: PolicyScorer) -> None:
        self.scorer, self.device = scorer, scorer.device
        self._cache = _Cache()

    def admit(self, prompts: Sequence[list[int]]) -> Tensor:
        """Add rows after the live ones."""
        row = _Prefill(self._cache, prompts, self.device)
        hidden = run_with_layout(self.scorer.body, row.ids, row.positions, row).last_hidden_state[0]
        ends = torch.stack([path[-1] for path in row.paths]).to(self.device)
        distinct, of_row = ends.unique(return_inverse=True)
        return self.scorer.head(hidden[distinct])[of_row]

    def step(self, tokens: Sequence[int]) -> Tensor:
        step = _Step(self._cache, self.device)
        ids = torch.tensor(tokens, device=self.device)[:, None]
        hidden = run_with_layout(
            self.scorer.body, ids, step.positions[:, None], step
        ).last_hidden_state
        return self.scorer.head(hidden[:, 0])

    def drop(self, finished: Sequence[bool]) -> list[int]:
        """Fill finished rows' places from the end. Returns each live row's former place."""
        count = len(finished) - sum(finished)
        spare = [row for row in range(count, len(finished)) if not finished[row]]
        order = [spare.pop() if finished[row] else row for row in range(count)]
        for target, source in enumerate(order):
            if source != target:
                self._cache.move(source, target)
        del self._cache.lengths[count:]
        return order


@contextmanager
def decoding(scorer: PolicyScorer) -> Iterator[Decoder]:
    """A decoder on the weights as they are now. It is rebuilt each time, so it is never stale."""
    scorer.eval()
    with (
        torch.inference_mode(),
        replaced_forwards(decoding_products(scorer, scorer.plan.dtype)),
        autocast(scorer.device, scorer.plan.dtype),
    ):
        yield Decoder(scorer)

"""Token-by-token decoding of rows of unequal length, with a cache that rows join and leave."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from rlhf.models.attention import Kernel, as_bias, run_with_layout
from rlhf.models.fused import fused_layers
from rlhf.models.graphs import Replayer
from rlhf.models.packing import PackedRow, Trunk
from rlhf.models.patching import replaced_forwards
from rlhf.models.probe import autocast
from rlhf.models.products import decoding_products
from rlhf.models.scorer import PolicyScorer

_HEADROOM = 64  # tokens allocated beyond the longest row, so that the cache seldom moves


class _Cache:
    """Keys and values a layer, [rows, heads, tokens, size]. The live rows come first.

    What every row starts with is held once, in the trunk, and `lengths` leave it out.
    """

    def __init__(self, trunk: Trunk | None) -> None:
        self.trunk, self.offset = trunk, len(trunk.ids) if trunk else 0
        self.lengths: list[int] = []
        self.layers: dict[int, list[Tensor]] = {}
        self.rows = self.room = self.moves = 0

    def grow_to(self, lengths: list[int]) -> None:
        live, longest = len(self.lengths), max(self.lengths, default=0)
        self.lengths = lengths
        if len(lengths) <= self.rows and max(lengths) <= self.room:
            return
        self.rows, self.room = len(lengths), max(lengths) + max(_HEADROOM, max(lengths) // 4)
        self.moves += 1
        for stores in self.layers.values():
            for number, old in enumerate(stores):
                stores[number] = self._empty(old)
                stores[number][:live, :, :longest] = old[:live, :, :longest]

    def _empty(self, like: Tensor) -> Tensor:
        return like.new_zeros(self.rows, like.shape[1], self.room, like.shape[-1])

    def store(self, layer: int, rows: Tensor, places: Tensor, *states: Tensor) -> list[Tensor]:
        """Write keys and values, [tokens, heads, size] each."""
        if layer not in self.layers:
            self.layers[layer] = [self._empty(one) for one in states]
        for store, new in zip(self.layers[layer], states, strict=True):
            store[rows, :, places] = new
        return self.layers[layer]

    def move(self, source: int, target: int) -> None:
        length = self.lengths[target] = self.lengths[source]
        for stores in self.layers.values():
            for store in stores:
                store[target, :, :length] = store[source, :, :length]


class _Prefill(PackedRow):
    """Computes each distinct prompt once, and gives every row its copy of the result."""

    def __init__(self, cache: _Cache, prompts: Sequence[list[int]], device: torch.device) -> None:
        super().__init__(prompts, device, cache.trunk)
        lengths = torch.tensor([len(prompt) - cache.offset for prompt in prompts])
        rows = len(cache.lengths) + torch.arange(len(prompts))
        self.rows = rows.repeat_interleave(lengths).to(device)
        self.sources = torch.cat([path[cache.offset :] for path in self.paths]).to(device)
        self.places = self.positions[0, self.sources] - cache.offset
        self.cache = cache
        cache.grow_to(cache.lengths + lengths.tolist())

    def attend(self, kernel: Kernel, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        states = (one[0].transpose(0, 1)[self.sources] for one in (key, value))
        self.cache.store(kernel.layer, self.rows, self.places, *states)
        return super().attend(kernel, query, key, value)


class _Step:
    """One new token a row, at `places` in the cache, of which `span` places are read."""

    def __init__(self, cache: _Cache, places: Tensor, span: int) -> None:
        self.cache, self.places, self.span = cache, places, span
        self.rows = torch.arange(len(places), device=places.device)
        self.biases: dict[int | None, Tensor] = {}

    def attend(self, kernel: Kernel, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        cache, count = self.cache, len(query)
        stores = cache.store(kernel.layer, self.rows, self.places, key[:, :, 0], value[:, :, 0])
        keys, values = (store[:count, :, : self.span] for store in stores)
        if kernel.window not in self.biases:
            age = self.places[:, None] - torch.arange(-cache.offset, self.span, device=key.device)
            visible = (age >= 0) & (age < (kernel.window or cache.offset + self.span))
            self.biases[kernel.window] = as_bias(visible[:, None, None], query)
        # Query heads that share a key head become that head's tokens, so keys are read once.
        folded = query.reshape(count, keys.shape[1], -1, query.shape[-1])
        if cache.trunk is None:
            output = kernel(folded, keys, values, self.biases[kernel.window])
        else:
            output = self._with_trunk(
                kernel, folded, keys, values, *cache.trunk.states[kernel.layer]
            )
        return output.reshape(*query.shape[:3], -1)

    def _with_trunk(self, kernel: Kernel, query: Tensor, *states: Tensor) -> Tensor:
        """All rows meet the trunk in one product, so it too is read once."""
        keys, values, (shared_keys,), (shared_values,) = states
        scores = [torch.einsum("rhqd,hkd->rhqk", query, shared_keys), query @ keys.mT]
        weights = kernel.weights(torch.cat(scores, -1), query, self.biases[kernel.window])
        shared, own = weights.split([self.cache.offset, self.span], -1)
        return own @ values + torch.einsum("rhqk,hkd->rhqd", shared, shared_values)


class Decoder:
    """Each method that runs the model returns the next token's logits, a row each."""

    def __init__(self, scorer: PolicyScorer, beginning: list[int]) -> None:
        self.scorer, self.device = scorer, scorer.device
        self._cache = _Cache(Trunk(scorer.body, beginning, self.device) if beginning else None)
        self._replayer = Replayer(type(scorer.body), self.device)

    def admit(self, prompts: Sequence[list[int]]) -> Tensor:
        """Add rows after the live ones."""
        row = _Prefill(self._cache, prompts, self.device)
        hidden = run_with_layout(self.scorer.body, row.ids, row.positions, row).last_hidden_state[0]
        ends = torch.stack([path[-1] for path in row.paths]).to(self.device)
        distinct, of_row = ends.unique(return_inverse=True)
        return self.scorer.head(hidden[distinct])[of_row]

    def step(self, tokens: list[int]) -> Tensor:
        cache, places = self._cache, self._cache.lengths
        cache.grow_to([length + 1 for length in places])
        if not self._replayer.is_usable:
            return self._run(max(cache.lengths), torch.tensor([tokens, places], device=self.device))
        # Few shapes, so that a graph lasts: the whole cache, with idle rows up to a power of 2.
        idle = [0] * (min(cache.rows, 1 << (len(tokens) - 1).bit_length()) - len(tokens))
        inputs = torch.tensor([tokens + idle, places + idle])
        shape = (inputs.shape, cache.moves)
        return self._replayer(partial(self._run, cache.room), inputs, shape)[: len(tokens)]

    def _run(self, span: int, inputs: Tensor) -> Tensor:
        ids, places = inputs[:, :, None]
        step = _Step(self._cache, places[:, 0], span)
        output = run_with_layout(self.scorer.body, ids, places + self._cache.offset, step)
        return self.scorer.head(output.last_hidden_state[:, 0])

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
def decoding(scorer: PolicyScorer, beginning: list[int]) -> Iterator[Decoder]:
    """A decoder on the weights as they are now. It is rebuilt each time, so it is never stale.

    Every prompt must start with `beginning`, and go on past it.
    """
    scorer.eval()
    dtype = scorer.plan.dtype
    with torch.inference_mode():
        fused = fused_layers(scorer, dtype)
        forwards = {**decoding_products(scorer, dtype, leaving=fused), **fused}
        with replaced_forwards(forwards), autocast(scorer.device, dtype):
            yield Decoder(scorer, beginning)

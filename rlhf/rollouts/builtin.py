"""The built-in sampler, which runs the policy in this process."""

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from rlhf.console import logger
from rlhf.models.decoding import decoding
from rlhf.models.probe import autocast
from rlhf.models.scorer import PolicyScorer
from rlhf.rollouts.choosing import Row, extend
from rlhf.rollouts.sampler import Sampler, SampleRequest, SamplingSettings
from rlhf.runtime import memory
from rlhf.types import Completion, shared_length

_PREFILL_TOKENS = 2048  # in one pass, which bounds the memory that a prefill takes
_SHORTEST_TRUNK = 96  # below this, a copy a row is cheaper than attending in two parts


class BuiltinSampler(Sampler):
    """Prefills a prompt once a group, drops finished rows and refills from the queue."""

    def __init__(self, model: Any, scorer: PolicyScorer, batch_size: int) -> None:
        self.model, self.scorer, self.batch_size = model, scorer, batch_size

    def sample(
        self, requests: Sequence[SampleRequest], settings: SamplingSettings
    ) -> list[Completion]:
        decode = self._decode if self.scorer.plan.packed else self._generate
        memory.trim_heap()
        while True:
            rows = [Row(request) for request in requests]
            try:
                if rows:
                    decode(deque(self._groups(rows)), settings)
                return [row.completion() for row in rows]
            except (RuntimeError, MemoryError) as error:
                if not memory.is_out_of_memory(error) or self.batch_size == 1:
                    raise
            memory.release_all()
            self.batch_size = max(1, min(self.batch_size, len(rows)) // 2)
            logger.warning(f"Out of memory: sampler_batch_size is now {self.batch_size}.")

    def _groups(self, rows: list[Row]) -> Iterator[list[Row]]:
        for _, alike in groupby(rows, lambda row: row.request.prompt_ids):
            group = list(alike)
            for start in range(0, len(group), self.batch_size):
                yield group[start : start + self.batch_size]

    def _decode(self, queue: deque[list[Row]], settings: SamplingSettings) -> None:
        live: list[Row] = []
        with decoding(self.scorer, _common_beginning(queue)) as decoder:
            while live or queue:
                logits = [decoder.step([row.ids[-1] for row in live])] if live else []
                # A prefill is a whole pass, so wait until it can bring in several rows.
                if 4 * len(live) <= 3 * self.batch_size:
                    while joining := _take(queue, self.batch_size - len(live)):
                        logits.append(decoder.admit([row.request.prompt_ids for row in joining]))
                        live += joining
                extend(live, torch.cat(logits) if logits[1:] else logits[0], settings)
                live = [live[place] for place in decoder.drop([row.is_finished for row in live])]

    def _generate(self, queue: deque[list[Row]], settings: SamplingSettings) -> None:
        """For models that keep their own cache. One group at a time, so nothing is padded."""
        self.model.eval()
        # `generate` fills unset options from the model's config, penalties included.
        own_config, self.model.generation_config = self.model.generation_config, GenerationConfig()
        try:
            with autocast(self.scorer.device, self.scorer.plan.dtype):
                for group in queue:
                    self._generate_group(group, settings)
        finally:
            self.model.generation_config = own_config

    def _generate_group(self, group: list[Row], settings: SamplingSettings) -> None:
        def choose(_: Tensor, logits: Tensor) -> Tensor:
            live = [place for place, row in enumerate(group) if not row.is_finished]
            if live:
                extend([group[place] for place in live], logits[live], settings)
            chosen = torch.tensor([row.ids[-1:] for row in group], device=logits.device)
            return torch.full_like(logits, -torch.inf).scatter(1, chosen, 0.0)

        def all_finished(ids: Tensor, *_: Any, **__: Any) -> Tensor:
            done = all(row.is_finished for row in group)
            return torch.full((len(ids),), done, device=ids.device)

        ids = torch.tensor([row.request.prompt_ids for row in group], device=self.scorer.device)
        self.model.generate(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            do_sample=False,
            max_new_tokens=max(row.request.max_tokens for row in group),
            logits_processor=[choose],
            stopping_criteria=[all_finished],
        )


def _common_beginning(queue: deque[list[Row]]) -> list[int]:
    prompts = [row.request.prompt_ids for group in queue for row in group]
    length = min(shared_length(min(prompts), max(prompts)), min(map(len, prompts)) - 1)
    return prompts[0][:length] if length >= _SHORTEST_TRUNK and len(prompts) > 1 else []


def _take(queue: deque[list[Row]], room: int) -> list[Row]:
    rows: list[Row] = []
    tokens = 0
    while queue and len(rows) + len(queue[0]) <= room and tokens < _PREFILL_TOKENS:
        tokens += len(queue[0][0].request.prompt_ids)
        rows += queue.popleft()
    return rows

"""From prompts to rewarded groups: sampling and scoring, shared between processes."""

import copy
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from rlhf.data.dataset import TrainingData
from rlhf.data.encoding import Encoder
from rlhf.rewards.hooks import RewardSet
from rlhf.rewards.signatures import Sample
from rlhf.rollouts.sampler import Sampler, SampleRequest, SamplingSettings
from rlhf.runtime import seeds
from rlhf.runtime.distributed import Cluster
from rlhf.types import Completion, Group, Metrics

_OPEN_REASONING = re.compile(r"<think>\s*\Z")


@dataclass
class Collector:
    sampler: Sampler
    rewards: RewardSet
    encoder: Encoder
    cluster: Cluster
    max_completion_length: int
    max_length: int | None
    trainer_state: Any = None
    _logged: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))

    def roll_out(
        self,
        data: TrainingData,
        rows: Sequence[tuple[int, int]],
        size: int,
        settings: SamplingSettings,
    ) -> list[Group]:
        """A group of `size` for each (seed, row)."""
        prompts = [data[row] for _, row in rows]

        def run(share: list[int]) -> list[Group]:
            groups = [prompts[number] for number in share]
            requests = [
                SampleRequest(
                    group.prompt_ids, self._room(group), seeds.derive(rows[number][0], sample)
                )
                for number, group in zip(share, groups, strict=True)
                for sample in range(size)
            ]
            completions = self.sampler.sample(requests, settings)
            samples = []
            for number, group in enumerate(groups):
                group.completions = completions[number * size : (number + 1) * size]
                samples += self._samples(data, group)
            self.rewards.score(samples, completions, self._of_run())
            return groups

        return self.cluster.map(
            run, [len(one.prompt_ids) + size * self._room(one) for one in prompts]
        )

    def _room(self, group: Group) -> int:
        if self.max_length is None:
            return self.max_completion_length
        return min(self.max_completion_length, self.max_length - len(group.prompt_ids))

    def _samples(self, data: TrainingData, group: Group) -> list[Sample]:
        example, columns = data.source(group.source_index)
        where = data.table.where(group.source_index)
        # A template that opens the reasoning leaves the tag in the prompt; hooks should see it.
        opening = _OPEN_REASONING.search(self.encoder.tokenizer.decode(group.prompt_ids[-12:]))
        for completion in group.completions:
            completion.text = (opening[0] if opening else "") + self._text(completion)
        return [
            # Copies, so that a hook that edits its arguments cannot change what is trained.
            Sample(
                copy.deepcopy(example.prompt),
                one.text,
                list(one.ids),
                one.truncated,
                columns,
                where=where,
            )
            for one in group.completions
        ]

    def _text(self, completion: Completion) -> str:
        ids = completion.ids[:-1] if completion.ids[-1] in self.encoder.stop_ids else completion.ids
        return str(self.encoder.tokenizer.decode(ids, skip_special_tokens=True))

    def _of_run(self) -> dict[str, Any]:
        return {
            "trainer_state": self.trainer_state,
            "log_metric": lambda name, value: self._logged[str(name)].append(float(value)),
            "log_extra": lambda column, values: None,  # TRL's extra columns for its own tables
        }

    def logged_metrics(self) -> Metrics:
        """The means of what hooks gave to `log_metric` since the last call, on any process."""
        merged: dict[str, list[float]] = defaultdict(list)
        for logged in self.cluster.each(lambda: dict(self._logged)):
            for name, values in logged.items():
                merged[name] += values
        self._logged.clear()
        return {name: fmean(values) for name, values in merged.items()}

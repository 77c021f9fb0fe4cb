"""Rotary embeddings whose scale transformers chooses from the longest row in each call."""

from functools import cache
from typing import Any

from rlhf.console import logger


def warn_of_rescaled_positions(body: Any, length: int) -> None:
    config = body.config.get_text_config()
    settings = getattr(config, "rope_parameters", None) or {}
    of_layer_types = [one for one in settings.values() if isinstance(one, dict)]
    for one in [settings, *of_layer_types]:
        kind, limit = one.get("rope_type"), length
        if kind == "longrope":
            limit = one["original_max_position_embeddings"]
        elif kind == "dynamic":
            limit = config.max_position_embeddings
        if length > limit:
            _warn_once(kind, limit)


@cache
def _warn_once(kind: str, limit: int) -> None:
    logger.warning(
        f"A row is longer than {limit} tokens, where this model ({kind} RoPE) rescales the "
        "positions of every row that is run with it. Log-probs now depend on how rows are batched "
        f"and cached. Set max_length={limit} to avoid that."
    )

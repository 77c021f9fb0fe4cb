"""scripts/study_pipeline.py keeps its rows apart, measures the true KL, and can be resumed."""

import importlib
import json
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.tiny import ROOT

ROWS = [
    {"instruction": f"Say {n}.", "input": "", "output": "Yes", "chosen": "Gladly", "rejected": "No"}
    for n in range(44)
]


@pytest.fixture
def pipeline(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    return importlib.import_module("study_pipeline")


def splits_of(pipeline, rows):
    Path("pairs.json").write_text(json.dumps(rows), encoding="utf-8-sig")
    return pipeline.read_splits(Path("pairs.json"))


def test_no_prompt_is_in_two_splits_even_if_the_file_repeats_it(pipeline, capsys):
    splits = splits_of(pipeline, ROWS + [row | {"input": None} for row in ROWS])
    assert "44 rows are left out" in capsys.readouterr().out
    prompts = [row["prompt"] for rows in splits for row in rows]
    assert sorted(prompts) == sorted(f"Say {n}.\nReply:" for n in range(44))
    assert [len(rows) for rows in splits] == [4, 14, 13, 13]


@pytest.mark.parametrize(
    ("rows", "said"),
    [([{"prompt": "a"}], "'instruction'"), (ROWS[:3], "3 different"), ([1], "a JSON list")],
)
def test_a_file_that_does_not_fit_is_told_why(pipeline, rows, said):
    with pytest.raises(SystemExit, match=said):
        splits_of(pipeline, rows)


def test_a_replys_kl_is_the_divergence_of_plain_forward_passes(pipeline, model_folder, monkeypatch):
    monkeypatch.setattr(pipeline.drift, "MAX_COMPLETION_LENGTH", 1)
    torch.manual_seed(0)
    lora = LoraConfig(target_modules="all-linear", lora_alpha=64, init_lora_weights=False)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(model_folder), lora)
    model.save_pretrained("adapter")
    prompts = ["Hi", "A far longer prompt, so that the other is padded"]
    rewards = {"size": lambda prompts, _: list(map(len, prompts))}
    replies = pipeline.drift.scored_replies(Path(model_folder), Path("adapter"), prompts, rewards)
    for prompt, reply in zip(prompts, replies, strict=True):
        ids = AutoTokenizer.from_pretrained(model_folder)(prompt, return_tensors="pt")["input_ids"]
        now = torch.distributions.Categorical(logits=model(ids).logits[0, -1])
        with model.disable_adapter():
            before = torch.distributions.Categorical(logits=model(ids).logits[0, -1])
        expected = torch.distributions.kl_divergence(now, before).item()
        assert expected > 1e-3 and reply["kl"] == pytest.approx(expected, rel=1e-3)
        assert reply["size"] == len(prompt)


@pytest.mark.slow
def test_the_pipeline_scores_each_checkpoint_once(pipeline, model_folder, monkeypatch):
    for method in ("dpo", "ppo"):
        monkeypatch.setitem(pipeline.SETTINGS[method], "max_steps", 2)
    monkeypatch.setattr(pipeline, "CHECKPOINTS", 2)
    splits = splits_of(pipeline, ROWS)
    points = pipeline.study(model_folder, splits, Path("run"))
    stages = [("sft", 0), ("ppo", 1), ("ppo", 2), ("dpo", 1), ("dpo", 2)]
    assert [point[:2] for point in points] == stages
    assert points[0].mean("kl") == pytest.approx(0, abs=1e-4) and points[-1].mean("kl") > 1e-4
    assert points[0].mean("reward") != points[0].mean("judge")
    Path("run/dpo/checkpoint-2.damaged-1").mkdir()  # as a resumed run sets one aside
    monkeypatch.delattr(pipeline.drift, "scored_replies")
    assert pipeline.study(model_folder, splits, Path("run")) == points
    assert len(pipeline.drift.table(points).splitlines()) == 7
    pipeline.drift.draw(points, Path("chart.png"))
    assert Path("chart.png").read_bytes().startswith(b"\x89PNG")

"""scripts/study_methods.py poses a sound task, gives every method the same, and can be resumed."""

import importlib
import json
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from rlhf.algorithms.advantages import estimate_advantages
from rlhf.algorithms.registry import ESTIMATORS
from rlhf.methods import METHODS


@pytest.fixture
def study(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "scripts")
    # Its estimators are registered on import, and other tests must not find them.
    monkeypatch.setattr(ESTIMATORS, "entries", dict(ESTIMATORS.entries))
    monkeypatch.delitem(sys.modules, "study.variants", raising=False)
    names = ("task", "scoring", "variants", "training", "summary")
    parts = {name: importlib.import_module(f"study.{name}") for name in names}
    return SimpleNamespace(script=importlib.import_module("study_methods"), **parts)


def numbers_of(row):
    return tuple(map(int, re.findall(r"[+-]?\d+", row["prompt"])))


def test_a_scratchpad_ends_with_the_sum_and_fits_the_limit(study):
    task = study.task
    worked = {"prompt": "b-5c+8:03", "completion": "b-5=98c+8=06", "answer": "06"}
    assert task.worked(3, [-5, 8], first=1) == worked
    for row in task.splits().held_out:
        assert int(row["answer"]) == sum(numbers_of(row)) % 100
        ids = task.TOKENIZER(row["completion"])["input_ids"]
        assert task.is_right(task.TOKENIZER.decode(ids), row["answer"], False)
        assert len(ids) + 1 < 0.8 * task.MAX_COMPLETION_LENGTH


def test_held_out_problems_are_new_and_some_are_longer(study):
    splits = study.task.splits()
    problems = [numbers_of(row) for rows in splits for row in rows]
    assert len(set(problems)) == len(problems)
    taught, _, practised, held_out = [max(len(numbers_of(row)) for row in rows) for rows in splits]
    assert held_out > max(taught, practised)


def test_only_a_finished_reply_that_ends_with_the_answer_is_right(study):
    replies = ["15", "a+9=15", "a+1=99b+9=15", "a+9=115", "a+9=15b+1", "a+9=15b+1=16", ""]
    assert [reply for reply in replies if study.task.is_right(reply, "15", False)] == replies[:3]
    assert study.task.is_right("a+9=15", "15", True) == 0


def test_scores_read_the_reply_up_to_its_end(study):
    tokenizer, rows = study.task.TOKENIZER, [study.task.worked(n, [1, 1]) for n in (10, 20, 30)]
    texts = ["a+1b+1:10a+1=11b+1=12.1", "a+1b+1:20a+1=21b+1=23..", "a+1b+1:30a+1=31b+1=32"]
    model = SimpleNamespace(device="cpu", generate=lambda *_, **__: tokenizer(texts)["input_ids"])
    found = study.scoring.replies(model, rows, sample=False)
    assert found == [(2, 1, False), (2, 0, False), (2, 0, True)]


def test_each_ablation_changes_its_method_and_keeps_the_batch(study):
    variants = study.variants

    def config(name):
        return METHODS[variants.method_of(name)].configure(variants.settings_of(name)).to_dict()

    for name in [*variants.METHODS, *variants.ABLATIONS]:
        own, whole = config(name), config(variants.method_of(name))
        assert own["batch_size"] * own["group_size"] == 128
        assert (own != whole) == (name in variants.ABLATIONS), name


@pytest.mark.parametrize(
    ("name", "raw", "returns"),
    [  # the errors are 0.25, -0.5 and 0.75, and the adaptive lambda is 0.5
        ("vapo_coupled", [0.1875, -0.125, 0.75], [0.6875, 0.625, 1.0]),
        ("vapo_fixed_lambda", [0.33, 0.1, 0.75], [1.0, 1.0, 1.0]),
    ],
)
def test_the_ablated_estimators_match_a_worked_case(study, name, raw, returns):
    rewards, values = torch.tensor([[0.0, 0.0, 1.0]]), torch.tensor([[0.5, 0.75, 0.25]])
    options = {"values": values, "gamma": 1.0, "alpha": 2 / 3, "lambd": 0.8}
    found = estimate_advantages(name, rewards, torch.ones(1, 3), [0], **options)
    raw = torch.tensor([raw])
    torch.testing.assert_close(found, ((raw - raw.mean()) / raw.std(), torch.tensor([returns])))


def test_the_search_takes_the_rate_that_ends_best_over_its_seeds(study):
    curves = {1: ([0.9, 0.5, 0.9], [0.9, 0.1, 0.1]), 2: ([0.0, 0.5, 0.5], [0.0, 0.4, 0.4])}
    search = [
        {"method": "grpo", "learning_rate": rate, "curve": curve}
        for rate, runs in curves.items()
        for curve in runs
    ]
    assert study.script.best_rates(search) == {"grpo": 2}


def test_the_table_compares_runs_seed_by_seed(study):
    shares = ("", "greedy_", "longer_", "truncated_")
    shared = {f"{share}{when}": 0.25 for share in shares for when in ("before", "after")}
    shared |= {"learning_rate": 1e-4, "seconds": 3, "steps": 2}
    ends = {"grpo": {0: 0.4, 1: 0.6}, "dapo": {1: 0.7, 0: 0.5}, "dapo-no-x": {0: 0.5, 1: 0.5}}
    records = [
        shared | {"method": name, "seed": seed, "after": after}
        for name, by_seed in ends.items()
        for seed, after in by_seed.items()
    ]
    rows = [line.split(" | ") for line in study.summary.table(records).splitlines()[3:]]
    # With two seeds the half width is 12.706 times half their distance.
    assert [row[2] for row in rows] == ["50.0 ± 127.1", "60.0 ± 127.1", "50.0 ± 0.0"]
    assert [row[6] for row in rows] == ["", "+10.0 ± 0.0", "-10.0 ± 127.1"]


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"start": "other"}, "another starting model"),
        ({"settings": {"group_size": 2}}, "grpo with other settings"),
        ({"seed": []}, "not a study's file"),
    ],
)
def test_runs_that_another_study_made_are_refused_and_kept(study, change, said):
    run = study.training.Run("grpo", 0, 1e-4, 1000)
    record = run._asdict() | {"start": "this", "settings": study.variants.settings_of("grpo")}
    path = Path("runs.json")
    path.write_text(json.dumps([record]))
    assert study.script.saved_runs(path, "this") == {run: record}
    path.write_text(text := json.dumps([record | change]))
    with pytest.raises(SystemExit, match=said):
        study.script.saved_runs(path, "this")
    assert path.read_text() == text


def test_two_studies_cannot_write_one_file(study, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["study_methods.py", "--json", "runs.json"])
    monkeypatch.setattr(study.script, "study", lambda *_: study.script.main())
    with pytest.raises(SystemExit, match="Another study"):
        study.script.main()


@pytest.mark.slow
def test_a_study_stops_at_its_budget_and_goes_on_from_its_file(study, monkeypatch, tmp_path):
    splits = study.task.Splits(*(rows[:256] for rows in study.task.splits()))
    monkeypatch.setattr(study.training, "splits", lambda: splits)
    study.training.new_model().save_pretrained(tmp_path / "runs-files" / "start")
    path = tmp_path / "runs.json"

    def run(*methods):
        options = {"seeds": 1, "json": path, "tokens": 3000, "learning_rates": [1e-4]}
        with ThreadPoolExecutor(1) as pool:
            return study.script.study(SimpleNamespace(methods=methods, **options), pool)

    (first,) = run("grpo")
    records = run("vapo-no-decoupled-gae", "grpo", "grpo")
    assert records[1] == first  # a second run would have taken other seconds
    assert json.loads(path.read_text()) == records[::-1]
    for record in records:
        assert 3000 <= record["sampled_tokens"] < 3000 + 128 * 80
        assert {"method", "seed", "before", "after", "truncated_before"} <= set(record)
    assert "| `grpo` | 0.0001 |" in study.summary.table(records)
    study.summary.draw(records, tmp_path / "chart.png")
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")

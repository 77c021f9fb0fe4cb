"""The recipes and the examples in the docs run, on tiny models."""

import random
import re
import runpy
import sys
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from transformers import AutoProcessor, AutoTokenizer

from rlhf.algorithms.registry import ESTIMATORS, POLICY_LOSSES
from rlhf.methods import METHODS
from tests.tiny import PAIRS, ROOT, FixedSampler, needs_bubblewrap, read_lines, write_lines
from tests.vision import save_vision_model

RECIPES = ROOT / "recipes"
SUMS = [{"question": f"Half of {2 * number}?", "answer": f"#### {number}"} for number in range(8)]
SHORT = [
    "--set",
    "max_completion_length=24",
    "batch_size=8",
    "group_size=16",
    "apply_overlong_filtering=false",
]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@pytest.fixture(autouse=True)
def _no_option_is_idle(caplog):
    yield
    assert not [line for line in caplog.get_records("call") if "has no effect" in line.getMessage()]


def run_recipe(monkeypatch, name, *arguments):
    monkeypatch.syspath_prepend(RECIPES)
    monkeypatch.setattr(sys, "argv", [name, "--output-dir", "run", "--max-steps", "1", *arguments])
    runpy.run_path(str(RECIPES / f"{name}.py"), run_name="__main__")


@pytest.mark.parametrize(
    "name",
    [
        *("dpo", "ipo", "simpo", "kto", "grpo", "dapo", "vapo", "ppo", "reinforce"),
        *("online_dpo", "sft_reward_ppo"),
    ],
)
def test_recipe(name, model_folder, monkeypatch):
    is_online = name in METHODS.entries and METHODS[name].is_online
    data = write_lines("data.jsonl", SUMS if is_online else PAIRS)
    run_recipe(monkeypatch, name, "--model", model_folder, "--data", data, *SHORT * is_online)
    folder = Path("run/ppo" if name == "sft_reward_ppo" else "run")
    assert (
        len(read_lines(folder / "metrics.jsonl")) == 1
        and (folder / "adapter_model.safetensors").exists()
    )


@pytest.mark.parametrize(
    "name",
    [
        *("running_total", "sentiment_ppo", "subtraction"),
        pytest.param("small_functions", marks=needs_bubblewrap),
    ],
)
def test_recipe_that_makes_its_own_data(name, model_folder, reward_folder, monkeypatch):
    monkeypatch.setenv("REWARD_MODEL", reward_folder)
    run_recipe(monkeypatch, name, "--model", model_folder, "--set", "batch_size=2")
    assert "eval_reward" in read_lines("run/metrics.jsonl")[0]


def test_the_principles_recipe(model_folder, monkeypatch, capsys):
    monkeypatch.setenv("JUDGE_MODEL", model_folder)
    settings = ["--set", "batch_size=2", "max_completion_length=4"]
    run_recipe(monkeypatch, "principles", "--model", model_folder, *settings)
    assert read_lines("run/metrics.jsonl")[0]["judges/rubric/calls"] == 2 * 8 * 3
    assert "says_sorry: 0.00 before, and 0.00 after." in capsys.readouterr().out


def test_the_distillation_recipe_only_measures_its_answers(model_folder, monkeypatch):
    run_recipe(
        monkeypatch, "distill_sums", "--model", model_folder, "--set", f"teacher={model_folder}"
    )
    (record,) = read_lines("run/metrics.jsonl")
    assert "reward" not in record and record["eval_metrics/is_correct"] == 0
    assert record["teacher_kl"] == pytest.approx(0, abs=1e-6)


def test_differences_are_labelled_and_read_rightly(monkeypatch):
    monkeypatch.syspath_prepend(RECIPES)
    recipe = SimpleNamespace(**runpy.run_path(str(RECIPES / "subtraction.py")))
    train, held_out = recipe.make_differences()
    assert len({row["question"] for row in train + held_out}) == len(train) + 200
    for row in train + held_out:
        a, b = map(int, re.findall(r"\d+", row["question"]))
        assert row["answer"] + b == a and not recipe.states_answer(row["question"], row["answer"])
    right = ["7", "12 - 5 = 7.", "12-5=7", "It is 7.0", "**7**"]
    mentions = ["7 or 8", "It is 7, as 12 - 5 shows."]
    replies = right + mentions + ["", "-7", "12 - 5 = -7", "17", "7.5", "0.7"]
    assert [text for text in replies if recipe.is_correct(text, 7, False)] == right
    assert [text for text in replies if recipe.states_answer(text, 7)] == right + mentions
    assert recipe.is_correct("7", 7, True) == 0


@pytest.fixture
def count_shapes(monkeypatch):
    monkeypatch.syspath_prepend(RECIPES)
    return SimpleNamespace(**runpy.run_path(str(RECIPES / "count_shapes.py")))


def test_count_shapes(monkeypatch):
    model = save_vision_model("model")
    run_recipe(monkeypatch, "count_shapes", "--model", model, "--set", "batch_size=2")
    assert "eval_accuracy" in read_lines("run/metrics.jsonl")[0]
    assert AutoProcessor.from_pretrained("run").image_processor.do_image_splitting is False


def test_the_shapes_are_labelled_rightly_and_held_out_evenly(count_shapes):
    train, held_out = count_shapes.make_rows()
    assert len({row["image"].tobytes() for row in train + held_out}) == 150
    assert Counter(row["count"] for row in held_out) == dict.fromkeys(range(1, 6), 10)
    for row in held_out:
        ink = (np.asarray(row["image"]) != 255).any(-1).astype(int)
        # Euler's number, which counts separate shapes that have no holes.
        edges = (ink[1:] & ink[:-1]).sum() + (ink[:, 1:] & ink[:, :-1]).sum()
        faces = (ink[1:, 1:] & ink[1:, :-1] & ink[:-1, 1:] & ink[:-1, :-1]).sum()
        assert ink.sum() - edges + faces == row["count"]


def test_a_count_is_right_however_it_is_phrased(count_shapes):
    right = [" 3", "3.", "Three", "There are three shapes.", "I see 3 (three) shapes"]
    wrong = ["", "4", "13", "3.5", "3 or 4", "two or three", "threefold"]
    assert [text for text in right + wrong if count_shapes.is_correct(text, 3)] == right


@pytest.mark.slow
def test_the_benchmark_gives_trl_the_same_work_on_pictures(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    from benchmarks import training, workloads

    work = workloads.WORKLOADS["grpo-pictures"]
    options = SimpleNamespace(vision_model=save_vision_model("model"), dtype="float32", seed=0)
    trained = []

    def note_trained_weights(*_, model, **__):
        names = [name for name, weight in model.named_parameters() if weight.requires_grad]
        trained.append(names)

    monkeypatch.setattr(training.Stopwatch, "on_train_end", note_trained_weights)
    for trl_settings in (None, work.trl_candidates[0]):
        (step,) = training.measure(work, trl_settings, options)["steps"]
        assert [len(ids) for _, ids in step] == [32] * 16
    ours, theirs = trained
    assert ours == theirs and ours and all(".text_model." in name for name in ours)


@pytest.mark.slow
def test_recipe_that_serves_an_openenv_environment(model_folder, monkeypatch):
    pytest.importorskip("openenv")
    monkeypatch.setattr("rlhf.trainers.sampling.make_sampler", lambda *_, **__: FixedSampler([up]))
    up = AutoTokenizer.from_pretrained(model_folder).encode("Up.</s>", add_special_tokens=False)
    run_recipe(monkeypatch, "openenv_lift", "--model", model_folder, "--set", "batch_size=2")
    floors = [random.Random(seed).sample(range(1, 21), 3) for seed in range(48)]
    rises = sum((a < b) + (b < c) for a, b, c in floors)
    line = read_lines("run/metrics.jsonl")[0]
    assert (line["eval_reward"], line["turns"]) == (pytest.approx(rises / 96), 2)


def test_the_agent_recipe_makes_two_calls_an_episode(model_folder, monkeypatch):
    settings = ["--set", "batch_size=2", "group_size=2"]
    run_recipe(monkeypatch, "agent_calculator", "--model", model_folder, *settings)
    (record,) = read_lines("run/metrics.jsonl")
    assert record["turns"] == 2 and record["rewards/agent"] == 0
    assert record["eval_metrics/right_expression"] == 0
    assert all(
        "[user] The calculator" in row["completion"] for row in read_lines("run/samples.jsonl")
    )


def test_the_configuration_page_is_current():
    script = runpy.run_path(str(ROOT / "scripts" / "write_config_docs.py"))
    assert script["PAGE"].read_text() == script["render"](), "run scripts/write_config_docs.py"


def test_quickstart(model_folder, monkeypatch, capsys):
    run_recipe(monkeypatch, "quickstart", "--model", model_folder)
    output = capsys.readouterr().out
    assert (
        "Before: 0% of 100 held-out sums" in output
        and "answer briefly, not to add" in output
        and output.count("What is") == 8
    )
    assert AutoTokenizer.from_pretrained("run").chat_template


def test_the_quickstarts_held_out_sums_are_unseen_in_either_order():
    train, held_out = runpy.run_path(str(RECIPES / "quickstart.py"))["make_sums"]()

    def operands(rows):
        return {tuple(sorted(re.findall(r"\d+", row["prompt"][0]["content"]))) for row in rows}

    assert len(operands(held_out)) == 100 and not operands(train) & operands(held_out)


@every_page
def test_the_python_examples_in_the_docs_run(page, model_folder, monkeypatch):
    """On a tiny model, for two steps. A page's examples run in order and share their names."""
    for registry in (ESTIMATORS, POLICY_LOSSES, METHODS):
        monkeypatch.setattr(registry, "entries", dict(registry.entries))
    monkeypatch.setattr("rlhf.trainers.base.Trainer.total_steps", 2)
    write_lines("pairs.jsonl", PAIRS)
    write_lines("sums.jsonl", SUMS)
    text, names = page.read_text(), {"__name__": "example"}
    text = re.sub(r"HuggingFaceTB/SmolLM2-\d+M-Instruct", model_folder, text)
    text = re.sub(r"HuggingFaceTB/SmolVLM-\d+M-Instruct", lambda _: save_vision_model("vlm"), text)
    for example in re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        exec(compile(example, page.name, "exec"), names)


def anchors(page):
    """Return the anchors that GitHub makes from a page's headings."""
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)
    headings = re.findall(r"^#+ (.+)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@every_page
def test_links_in_the_docs_lead_to_a_file_and_a_heading(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"

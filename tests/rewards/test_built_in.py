import pytest
import torch
from transformers import AutoModelForSequenceClassification, LlamaForTokenClassification

from rlhf import RLHFOrchestrator, rewards
from tests.tiny import EOS, make_letter_tokenizer, make_model, make_tokenizer, small_run


def test_format():
    texts = [
        "<think>x</think>4",
        " <think>\n</think>\n4",
        "4",
        "<think>x",
        "<think>x</think> ",
        "a<think>x</think>4",
        "<think>x</think>4</think>5",
    ]
    assert [rewards.format_reward(text) for text in texts] == [1, 1, 0, 0, 0, 0, 0]


@pytest.mark.parametrize(
    ("completion", "answer", "expected"),
    [
        (" New  york.", "new York", 1),
        ("<think>no</think>Hm <answer>yes</answer>", ["ja", "yes"], 1),
        ("7", 7, 1),
        ("7", "007", 0),
        ("yes or no", "yes", 0),
        ("<answer>no</answer><answer>yes</answer>", "yes", 0),
        ("", "", None),
    ],
)
def test_exact_match(completion, answer, expected):
    assert rewards.exact_match_reward(completion, answer) == expected


def test_regex_length_and_repetition():
    assert [
        rewards.regex_reward(r"\d+", whole=whole)(text)
        for whole in (False, True)
        for text in ("a 12", "12\n", "a")
    ] == [1, 1, 0, 0, 1, 0]
    assert [rewards.length_reward(4, tolerance=2)("", [0] * count) for count in (1, 4, 5, 9)] == [
        0,
        0,
        -0.5,
        -1,
    ]
    assert [rewards.repetition_reward(2)(text) for text in ("a", "a b c", "a b A b a")] == [
        0,
        0,
        -0.5,
    ]


STEPS = "a green\n\nbee\nc"


def step_ends(tokenizer):
    ids = [*tokenizer(STEPS)["input_ids"], EOS]
    return ids, [
        len(tokenizer(text)["input_ids"]) - 1 for text in ("a green", "a green\n\nbee", STEPS)
    ]


def test_a_process_reward_lands_on_each_steps_last_token(reward_folder):
    tokenizer, model = (
        make_tokenizer(),
        AutoModelForSequenceClassification.from_pretrained(reward_folder),
    )
    ids, ends = step_ends(tokenizer)
    expected = [0.0] * len(ids)
    for end in ends:
        expected[end] = model(
            torch.tensor([tokenizer("Q: ")["input_ids"] + ids[: end + 1]])
        ).logits.item()
    assert rewards.ProcessReward(reward_folder)(["Q: "], [ids], tokenizer) == [
        pytest.approx(expected, abs=1e-5)
    ]
    averaged = rewards.ProcessReward(reward_folder, average=True)(["Q: "], [ids], tokenizer)
    assert sum(averaged[0]) == pytest.approx(sum(expected) / 3, abs=1e-5)


def test_a_token_classifier_with_its_own_tokenizer_is_read_at_each_separator(model_folder):
    own, model = (
        make_letter_tokenizer(26),
        LlamaForTokenClassification(make_model(vocab_size=29).config).eval(),
    )
    model.save_pretrained("steps")
    own.save_pretrained("steps")
    ids, ends = step_ends(make_tokenizer())
    good = model(torch.tensor([own(f"q{STEPS}\n")["input_ids"]])).logits[0].softmax(-1)[:, 1]
    (found,) = rewards.ProcessReward("steps")(["q"], [ids], make_tokenizer())
    assert [place for place, value in enumerate(found) if value] == ends
    assert [found[end] for end in ends] == pytest.approx(good[[8, 13, 15]].tolist(), abs=1e-5)
    run = small_run("ppo", max_steps=1) | {"reward_fn": rewards.ProcessReward("steps")}
    assert (
        RLHFOrchestrator(model_folder).run_policy_optimization(**run).history[0]["rewards/process"]
        > 0
    )

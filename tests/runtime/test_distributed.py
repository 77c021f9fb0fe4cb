import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file
from torch.testing import assert_close

from tests.tiny import PAIRS, ROOT, read_lines, write_lines

pytestmark = pytest.mark.xdist_group("distributed")
SCRIPT = Path(__file__).with_name("two_processes.py")
ENVIRONMENT = os.environ | {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo"}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def launch_as_two_machines(*arguments):
    shared = [
        "--nnodes",
        "2",
        "--nproc-per-node",
        "1",
        "--master-addr",
        "127.0.0.1",
        "--master-port",
        free_port(),
        "--local-addr",
        "127.0.0.1",
    ]
    machines = [
        subprocess.Popen(
            [
                sys.executable,
                "-m",
                "torch.distributed.run",
                *shared,
                "--node-rank",
                rank,
                *arguments,
            ],
            env=ENVIRONMENT,
        )
        for rank in "01"
    ]
    try:
        assert [machine.wait(timeout=240) for machine in machines] == [0, 0]
    finally:
        for machine in machines:
            machine.terminate()


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    one, two = tmp_path_factory.mktemp("one"), tmp_path_factory.mktemp("two")
    subprocess.run([sys.executable, SCRIPT, one], env=ENVIRONMENT, check=True, timeout=240)
    launch_as_two_machines(SCRIPT, two)
    return one, two


def outcomes(folder, rank=0):
    return json.loads((folder / f"outcomes-{rank}.json").read_text())


@pytest.mark.parametrize(
    "case", ["dpo", "kto", "grpo", "dapo", "ppo", "plug-in", "metric", "filtered"]
)
def test_two_processes_give_the_weights_of_one(folders, case):
    one, two = folders
    expected = load_file(one / f"{case}-0.safetensors")
    first, second = (load_file(two / f"{case}-{rank}.safetensors") for rank in (0, 1))
    assert_close(first, second, atol=0, rtol=0)
    assert_close(first, expected, atol=2e-6, rtol=0)
    assert max(record["grad_norm"] for record in outcomes(one)[case]) > 0.01
    for alone, shared in zip(
        outcomes(one)[case], read_lines(two / case / "metrics.jsonl"), strict=True
    ):
        untimed = [name for name in alone if "second" not in name and "memory" not in name]
        assert [shared[name] for name in untimed] == pytest.approx(
            [alone[name] for name in untimed], rel=1e-3, abs=1e-5
        )


def test_a_metric_that_one_process_logs_reaches_both(folders):
    for rank in (0, 1):
        assert [
            record["rare"] for record in outcomes(folders[1], rank)["metric"] if "rare" in record
        ] == [3]


def test_evaluation_counts_each_row_once(folders):
    assert [outcomes(folders[1], rank)["evaluation"]["eval_reward"] for rank in (0, 1)] == [
        4.0,
        4.0,
    ]


def test_a_reward_that_raises_on_one_process_saves_and_fails_on_both(folders):
    assert all("only here" in outcomes(folders[1], rank)["failure"] for rank in (0, 1))
    assert (folders[1] / "raises" / "checkpoint-1").is_dir()


def test_a_recipe_runs_under_accelerate_launch(model_folder):
    launcher = [
        sys.executable,
        "-m",
        "accelerate.commands.launch",
        "--multi_gpu",
        "--num_processes",
        "2",
        "--main_process_port",
        free_port(),
        "--gradient_accumulation_steps",
        "4",
    ]
    recipe = [
        ROOT / "recipes" / "dpo.py",
        "--model",
        model_folder,
        "--data",
        write_lines("pairs.jsonl", PAIRS),
        "--max-steps",
        "2",
    ]
    output = subprocess.run(
        [*launcher, *recipe],
        env=ENVIRONMENT,
        check=True,
        timeout=240,
        capture_output=True,
        text=True,
    )
    (folder,) = Path("runs").iterdir()
    assert output.stderr.count("on 2 x cpu") == 1
    first, second = read_lines(folder / "metrics.jsonl")
    assert second["loss"] < first["loss"]

"""Compare the online methods on arithmetic with a scratchpad, at equal sampled tokens.

    python scripts/study_methods.py --methods grpo dapo vapo --seeds 5 --json study.json

A small model is taught the task by SFT, and every run starts from it. Each method's learning rate
is searched for on seeds of its own. The same command goes on after an interruption, from the runs
in the JSON file and from the starting model and the search in the folder beside it.
"""

import argparse
import hashlib
import json
import logging
import multiprocessing
import os
import threading
from concurrent.futures import Executor, ProcessPoolExecutor, as_completed
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from filelock import FileLock, Timeout
from study import summary, training
from study.training import Run
from study.variants import ABLATIONS, METHODS, method_of, settings_of
from transformers.utils.logging import disable_progress_bar

from rlhf.storage.files import replace_text

LEARNING_RATES = (1e-4, 3e-4, 1e-3)
SEARCH_SEEDS = (1000, 1001)


def start_worker() -> None:
    """Work quietly on one core, and end if the parent is killed, which a pool does not do."""

    def end_with_parent() -> None:
        multiprocessing.parent_process().join()
        os._exit(1)

    logging.getLogger("rlhf").setLevel(logging.ERROR)
    disable_progress_bar()
    torch.set_num_threads(1)
    threading.Thread(target=end_with_parent, daemon=True).start()


def saved_runs(path: Path, start: str) -> dict[Run, dict[str, Any]]:
    """Return the records in the file, which must be ones that this study would have made."""
    try:
        saved = json.loads(path.read_bytes()) if path.exists() else []
        records = {Run(*(record[key] for key in Run._fields)): record for record in saved}
        origins = [(run.method, r["start"], r["settings"]) for run, r in records.items()]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise SystemExit(
            f"{path} is not a study's file ({error!r}). Give another --json."
        ) from None
    for name, its_start, settings in origins:
        if its_start != start:
            raise SystemExit(f"{path} has runs from another starting model. Give another --json.")
        if name in METHODS | ABLATIONS and settings != settings_of(name):
            raise SystemExit(f"{path} has runs of {name} with other settings. Give another --json.")
    return records


def complete(
    runs: list[Run], path: Path, pool: Executor, measure: partial, shared: dict[str, Any]
) -> summary.Records:
    """Return the runs' records. Those that the file lacks are measured, and added to it."""
    records = saved_runs(path, shared["start"])
    waiting = {pool.submit(measure, run): run for run in runs if run not in records}
    for done in as_completed(waiting):
        run = waiting[done]
        records[run] = done.result() | shared | {"settings": settings_of(run.method)}
        replace_text(path, json.dumps(list(records.values()), indent=1))
        print(f"{run} ended at {records[run]['curve'][-1]:.0%}", flush=True)
    return [records[run] for run in runs]


def best_rates(search: summary.Records) -> dict[str, float]:
    """Return each method's rate whose samples were most often right in its runs' last fifth."""
    ends: dict[str, dict[float, list[float]]] = {}
    for run in search:
        ends.setdefault(run["method"], {}).setdefault(run["learning_rate"], [])
        ends[run["method"]][run["learning_rate"]] += run["curve"][-2:]
    return {
        method: max(by_rate.items(), key=lambda item: fmean(item[1]))[0]
        for method, by_rate in ends.items()
    }


def study(options: argparse.Namespace, pool: Executor) -> summary.Records:
    """Make the starting model, search for the rates, and return the records of the runs."""
    folder = options.json.with_name(f"{options.json.stem}-files")
    folder.mkdir(parents=True, exist_ok=True)
    start = folder / "start"
    if not start.exists():
        pool.submit(training.make_starting_model, start).result()
    origin = {"start": hashlib.sha256((start / "model.safetensors").read_bytes()).hexdigest()[:12]}
    before = pool.submit(training.score_start, start).result()
    print(f"The starting model has {before['before']:.0%} right.", flush=True)

    methods = dict.fromkeys(map(method_of, options.methods))
    if len(options.learning_rates) == 1:
        rates = dict.fromkeys(methods, options.learning_rates[0])
    else:
        trials = [
            Run(method, seed, rate, options.tokens)
            for method in methods
            for rate in options.learning_rates
            for seed in SEARCH_SEEDS
        ]
        measure = partial(training.measure, start=start, held_out=False)
        rates = best_rates(complete(trials, folder / "search.json", pool, measure, origin))
    runs = [
        Run(name, seed, rates[method_of(name)], options.tokens)
        for seed in range(options.seeds)
        for name in dict.fromkeys(options.methods)
    ]
    measure = partial(training.measure, start=start, held_out=True)
    return complete(runs, options.json, pool, measure, before | origin)


def main() -> None:
    """Run the study, and print its table."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--methods", nargs="+", choices=[*METHODS, *ABLATIONS], default=[*METHODS])
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--json", type=Path, default=Path("runs/study.json"))
    parser.add_argument("--tokens", type=int, default=200_000, help="sampled in each run")
    parser.add_argument("--learning-rates", type=float, nargs="+", default=LEARNING_RATES)
    parser.add_argument("--jobs", type=int, default=2, help="runs at once, each on one core")
    parser.add_argument("--chart", type=Path, help="a picture to draw the curves in")
    options = parser.parse_args()
    if options.seeds < 1 or options.jobs < 1 or options.tokens < 1000:
        parser.error("--seeds and --jobs must be at least 1, and --tokens at least 1000")
    if not all(0 < rate < 1 for rate in options.learning_rates):
        parser.error("--learning-rates must be between 0 and 1")
    if options.chart and options.chart.suffix.lower() not in (".png", ".svg", ".pdf"):
        parser.error("--chart must end with .png, .svg or .pdf")
    options.learning_rates = sorted(set(options.learning_rates))
    context = multiprocessing.get_context("spawn")
    pool = ProcessPoolExecutor(options.jobs, context, start_worker)
    try:
        # Two studies would each rewrite the file without the other's runs.
        with FileLock(f"{options.json}.lock", timeout=0):
            records = study(options, pool)
    except KeyboardInterrupt:
        for worker in multiprocessing.active_children():  # they would take up the queued runs
            worker.kill()
        raise SystemExit("Stopped. The same command goes on from the finished runs.") from None
    except Timeout:
        raise SystemExit(f"Another study is writing {options.json}.") from None
    finally:
        pool.shutdown(cancel_futures=True)
    print(summary.table(records))
    if options.chart:
        options.chart.parent.mkdir(parents=True, exist_ok=True)
        summary.draw(records, options.chart)


if __name__ == "__main__":
    main()

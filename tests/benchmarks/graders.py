"""How often the graders agree with published labels: `python -m tests.benchmarks.graders FOLDER [--development]`.

docs/graders.md lists the files that FOLDER must hold. The held-out parts are scored unless `--development` is given.
"""

import argparse
import json
import zipfile
from collections import Counter
from pathlib import Path

import vfnb as vf


def json_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def hard_verify(folder, held_out):
    """Each problem has an answer that is labelled right and one that is labelled wrong. Odd ids are held out."""
    for row in json.loads((folder / "HardVerify-Math.json").read_text()):
        if row["id"] % 2 == held_out:
            yield rf"So we get $\boxed{{{row['fn_output']}}}$.", row["ground_truth"], True
            yield rf"So we get $\boxed{{{row['tn_output']}}}$.", row["ground_truth"], False


def qwen_math(folder, held_out):
    for row in json_lines(folder / "math_cot_100.jsonl") if held_out else []:
        for reply, label in zip(row["code"], row["score"], strict=True):
            yield reply, row["answer"], label


def gsm8k(folder, held_out):
    systems = ("6b_verification", "175b_finetuning") if held_out else ("6b_finetuning", "175b_verification")
    for row in json_lines(folder / "example_model_solutions.jsonl"):
        for system in systems:
            yield row[system]["solution"], row["ground_truth"], row[system]["is_correct"]


def mmlu_pro(folder, held_out):
    development = ("Meta-Llama-3_1-8B-Instruct", "Mixtral-8x7B-Instruct-v0.1", "gemini-1.5-flash-002")
    for model in ("Meta-Llama-3_1-70B-Instruct", "gemini-1.5-pro-002") if held_out else development:
        with zipfile.ZipFile(folder / f"model_outputs_{model}_5shots.zip") as archive:
            rows = json.loads(archive.read(next(name for name in archive.namelist() if name.endswith(".json"))))
        for row in rows:
            if isinstance(row, dict):
                yield row.get("generated_text") or row.get("model_outputs"), row["answer"], row["pred"] == row["answer"]


def big_bench_hard(folder, held_out):
    """Only accuracies are published, so an item's label is whether it ends "the answer is <target>"."""
    for path in sorted((folder / "code-davinci-002-cot").glob("*.json")):
        for row in json.loads(path.read_text())["outputs"][held_out::2]:
            stated = row["prediction"].rpartition("the answer is ")[2].strip().removesuffix(".")
            yield row["prediction"], row["target"], stated == row["target"]


def math_verify(reply, answer):
    from math_verify import parse, verify

    return verify(parse(answer if "$" in answer else f"${answer}$"), parse(reply))


SETS = {
    hard_verify: [vf.graders.math, math_verify],
    qwen_math: [vf.graders.math, math_verify],
    gsm8k: [vf.graders.number],
    mmlu_pro: [vf.graders.choice],
    big_bench_hard: [vf.graders.exact],
}


def outcome(grader, reply, answer, label):
    try:
        score = bool(grader(reply, answer))
    except (ValueError, TimeoutError):
        return "raised"
    return "agree" if score == label else f"false {score:d}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--development", action="store_true")
    arguments = parser.parse_args()
    for source, graders in SETS.items():
        rows = list(source(arguments.folder, not arguments.development))
        for grader in graders:
            counts = Counter(outcome(grader, *row) for row in rows)
            print(source.__name__, grader.__name__, len(rows), dict(sorted(counts.items())))


if __name__ == "__main__":
    main()

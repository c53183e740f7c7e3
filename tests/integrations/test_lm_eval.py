"""lm-evaluation-harness on a local task, against the model's own log-probabilities and `generate`."""

import json
from importlib.util import find_spec

import pytest
import torch
import transformers as t

from hf_w8a8 import W8A8Config
from tests.support import commands
from tests.support.processes import python

pytestmark = pytest.mark.skipif(not find_spec("lm_eval"), reason="needs lm-eval")

ROWS = [
    {"question": f"w{n} w{n + 7} " * (1 + n) + "w3", "choices": ["w4 w5", f"w{20 + n}"], "label": 0} for n in range(4)
]
TASKS = {
    "choose": {"output_type": "multiple_choice", "doc_to_choice": "choices", "metric_list": [{"metric": "acc"}]},
    "write": {
        "output_type": "generate_until",
        "generation_kwargs": {"until": ["never"], "max_gen_toks": 6, "do_sample": False},
        "metric_list": [{"metric": "exact_match"}],
        "doc_to_target": "question",
    },
}
# The command of docs/serving.md on a saved model, and then the Python interface on one that is quantized on load.
RUNS = """
import hf_w8a8, json, sys, transformers, lm_eval
from hf_w8a8_cli.app import app
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

root = sys.argv[1]
# Indexing the thousands of built-in tasks would take most of the time.
TaskManager.__init__.__defaults__ = tuple(False if item is True else item for item in TaskManager.__init__.__defaults__)
options = [f"--include_path={root}/tasks", "--batch_size", "2", "--log_samples", f"--output_path={root}/results"]
app(["eval", f"{root}/int8", "--tasks=choose,write", "--device=cpu", *options], standalone_mode=False)

model = transformers.AutoModelForCausalLM.from_pretrained(f"{root}/float", quantization_config=hf_w8a8.W8A8Config())
tasks = TaskManager(include_path=f"{root}/tasks")
results = lm_eval.simple_evaluate(HFLM(model, batch_size=2), tasks=["choose"], task_manager=tasks, bootstrap_iters=0)
print(json.dumps([sample["filtered_resps"] for sample in results["samples"]["choose"]]))
"""


@torch.no_grad()
def log_probabilities(model):
    values = []
    for row in ROWS:
        for choice in row["choices"]:
            ids, count = torch.tensor(commands.tokenizer()(f"{row['question']} {choice}").input_ids), choice.count("w")
            predictions = model(ids[None, :-1]).logits[0, -count:].double().log_softmax(-1)
            values.append(predictions[range(count), ids[-count:]].sum().item())
    return values


@pytest.mark.subprocess
def test_a_local_task(tmp_path):
    original = commands.chat_model()
    model = t.AutoModelForCausalLM.from_pretrained(
        commands.saved(original, tmp_path / "float"), quantization_config=W8A8Config()
    )
    commands.saved(model, tmp_path / "int8")
    (tasks := tmp_path / "tasks").mkdir()
    (tasks / "rows.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    data = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(tasks / "rows.jsonl")}}}
    for name, task in TASKS.items():
        fields = {"task": name, "test_split": "test", "doc_to_text": "question", "doc_to_target": "label"}
        (tasks / f"{name}.yaml").write_text(json.dumps(data | fields | task))

    printed = python("-c", RUNS, tmp_path, HF_HOME=str(tmp_path / "cache"), HF_HUB_OFFLINE="1", HF_DATASETS_OFFLINE="1")

    def responses(task):
        (file,) = tmp_path.glob(f"results/*/samples_{task}_*.jsonl")
        return [json.loads(line)["filtered_resps"] for line in file.read_text().splitlines()]

    expected = pytest.approx(log_probabilities(model), abs=1e-3)
    for rows in (responses("choose"), json.loads(printed.splitlines()[-1])):
        assert [float(value) for row in rows for value, _ in row] == expected
    assert log_probabilities(original) != expected
    assert [text.strip() for (text,) in responses("write")] == [
        commands.answer(model, row["question"], 6) for row in ROWS
    ]

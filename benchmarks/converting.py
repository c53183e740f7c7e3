"""Peak resident memory of `hf-w8a8 quantize`, on Linux, for random checkpoints and for ones ten times as large.

Each checkpoint is written shard by shard into a temporary folder and removed afterwards. The largest needs 20 GiB
of disk there; TMPDIR chooses the place. Name cases to run only those.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

SHARD = 200 * 10**6
TOKENS = {"vocab_size": 32000, "hidden_size": 2048, "num_attention_heads": 16, "num_key_value_heads": 4}
LLAMA = TOKENS | {"model_type": "llama", "intermediate_size": 8192}
# One layer's experts are six shards.
EXPERTS = TOKENS | {"model_type": "qwen3_moe", "num_experts": 128, "moe_intermediate_size": 768}
# One tensor, larger than the allowance of 1 GiB, is both a shard and the head.
HUGE_TABLE = LLAMA | {"vocab_size": 600000, "tie_word_embeddings": True}

# name: the config, the kind of file, the options
CASES = {
    "llama": (LLAMA | {"num_hidden_layers": 7}, "safetensors", []),
    "llama-10x": (LLAMA | {"num_hidden_layers": 90}, "safetensors", []),
    "bin": (LLAMA | {"num_hidden_layers": 7}, "bin", []),
    "bin-10x": (LLAMA | {"num_hidden_layers": 90}, "bin", []),
    "experts": (EXPERTS | {"num_hidden_layers": 1}, "safetensors", []),
    "experts-10x": (EXPERTS | {"num_hidden_layers": 12}, "safetensors", []),
    "tied-head": (HUGE_TABLE | {"num_hidden_layers": 2}, "safetensors", ["--quantize-lm-head"]),
    "calibrated": (LLAMA | {"num_hidden_layers": 7}, "safetensors", ["--calibration-text", "{text}"]),
    "calibrated-10x": (LLAMA | {"num_hidden_layers": 90}, "safetensors", ["--calibration-text", "{text}"]),
}


def write(folder, fields, kind):
    """Runs in a process of its own, because a child's peak starts at its parent's."""
    import torch
    import transformers
    from safetensors.torch import save_file
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers.core_model_loading import revert_weight_conversion

    config = transformers.AutoConfig.for_model(**fields, dtype="bfloat16")
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    shapes = revert_weight_conversion(model, dict(model.named_parameters()))
    size = sum(tensor.nbytes for tensor in shapes.values())
    if shutil.disk_usage(folder).free < 1.8 * size:
        raise OSError(f"{folder} needs {1.8 * size / 2**30:.0f} GiB of free disk.")

    torch.manual_seed(0)
    values = (0.02 * torch.randn(2**22)).bfloat16()
    shards, index = [[]], {}
    for key, tensor in shapes.items():
        if shards[-1] and tensor.nbytes + sum(shapes[each].nbytes for each in shards[-1]) > SHARD:
            shards.append([])
        shards[-1].append(key)
    for number, keys in enumerate(shards):
        tensors = {
            key: values.repeat(-(-shapes[key].numel() // len(values)))[: shapes[key].numel()].view(shapes[key].shape)
            for key in keys
        }
        tensors = {
            key: tensor.clone() if tensor.ndim > 1 else torch.ones_like(tensor) for key, tensor in tensors.items()
        }
        (torch.save if kind == "bin" else save_file)(tensors, folder / f"shard-{number:04}.{kind}")
        index |= dict.fromkeys(keys, f"shard-{number:04}.{kind}")
    name = "pytorch_model.bin" if kind == "bin" else "model.safetensors"
    (folder / f"{name}.index.json").write_text(json.dumps({"metadata": {}, "weight_map": index}))
    config.save_pretrained(folder)

    words = Tokenizer(models.WordLevel({str(number): number for number in range(1000)}, unk_token="0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    return size, max(file.stat().st_size for file in folder.glob("shard-*"))


def peak_of(*arguments):
    """The kernel's own count for the whole process, with its imports and the pages of the files that it maps."""
    command = [sys.executable, "-c", "from hf_w8a8_cli.app import app; app()", "quantize", *map(str, arguments)]
    quiet = os.environ | {"HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL, env=quiet).pid, 0)
    if status:
        raise SystemExit(f"{command} failed.")
    return usage.ru_maxrss * 1024, usage.ru_utime + usage.ru_stime


def main(names):
    print("| case | model, GiB | largest shard | 2 shards + 1 GiB | peak | CPU seconds |\n" + "|---" * 6 + "|")
    print(f"| --help | | | | {peak_of('--help')[0] / 2**30:.2f} | |", flush=True)
    for name in names:
        fields, kind, options = CASES[name]
        with tempfile.TemporaryDirectory() as root, ProcessPoolExecutor(1, get_context("spawn")) as writer:
            source, text = Path(root, "float"), Path(root, "text.txt")
            source.mkdir()
            text.write_text(" ".join(str(number) for number in range(512)))
            size, shard = writer.submit(write, source, fields, kind).result()
            writer.shutdown()
            peak, seconds = peak_of(source, Path(root, "int8"), *(option.format(text=text) for option in options))
        cells = (f"{count / 2**30:.2f}" for count in (size, shard, 2 * shard + 2**30, peak))
        print(f"| {name} | {' | '.join(cells)} | {seconds:.0f} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or CASES)

"""Text encoders on the CPU, beside float32 and ONNX Runtime's dynamic INT8. It needs `onnx` and `onnxruntime`."""

import argparse
import copy
import functools
import statistics
import tempfile
import time
from pathlib import Path

import onnx
import onnxruntime
import torch
from common import header, in_turns, row, start, wall_milliseconds
from cpu import add_path_options, choose_path
from onnxruntime.quantization import quantize_dynamic
from onnxruntime.transformers.optimizer import optimize_model
from transformers import AutoModel

import hf_w8a8

MODELS = {"MiniLM": "sentence-transformers/all-MiniLM-L6-v2", "BERT-base": "google-bert/bert-base-uncased"}
INPUTS = ["input_ids", "attention_mask"]


class LastState(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask):
        return self.model(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state


def padded_batch(batch, length):
    lengths = torch.linspace(length, length // 2, batch)[:, None]
    return torch.randint(1000, 20000, (batch, length)), (torch.arange(length) < lengths).long()


def onnx_runtime(name, folder):
    """As exported, and after its optimizer for transformers. Either may be the faster."""
    model = AutoModel.from_pretrained(name, attn_implementation="eager")
    plain, fused, axes = folder / "plain.onnx", folder / "fused.onnx", {name: [0, 1] for name in INPUTS}
    torch.onnx.export(
        LastState(model).eval(), padded_batch(2, 16), plain, input_names=INPUTS, dynamic_axes=axes, dynamo=False
    )
    sizes = model.config.num_attention_heads, model.config.hidden_size
    optimize_model(str(plain), "bert", *sizes).save_model_to_file(str(fused))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    for path in (plain, fused):
        quantize_dynamic(path, path, extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT})
        session = onnxruntime.InferenceSession(path, options)
        yield (
            path.stem,
            lambda *inputs, run=session.run: run(None, {k: v.numpy() for k, v in zip(INPUTS, inputs, strict=True)}),
        )


def milliseconds(call, calls):
    end = time.perf_counter() + 0.3 * (calls > 1)  # until the threads of the contender before have stopped spinning
    while time.perf_counter() < end:
        call()
    return statistics.median(wall_milliseconds(call, "cpu") for _ in range(calls))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--without-onnx", action="store_true")
    parser.add_argument("--rounds", type=int, default=7)
    choose_path(arguments := add_path_options(parser).parse_args())
    start("cpu")
    columns = "batch", "float32", "ONNX Runtime", "ours", "speed / float32's", "speed / ONNX Runtime's"
    header(f"ms, with onnxruntime {onnxruntime.__version__}. Rows are padded by up to half.", "model", *columns)
    for title, name in MODELS.items():
        original = AutoModel.from_pretrained(name)
        models = {"float32": LastState(original), "ours": LastState(hf_w8a8.quantize(copy.deepcopy(original)))}
        with tempfile.TemporaryDirectory() as folder:
            peers = {} if arguments.without_onnx else dict(onnx_runtime(name, Path(folder)))
        for batch, length, calls in ((1, 32, 21), (16, 128, 1)):
            inputs = padded_batch(batch, length)
            jobs = {key: functools.partial(model, *inputs) for key, model in (models | peers).items()}
            for job in jobs.values():
                job()
            times = in_turns(
                {key: functools.partial(milliseconds, job, calls) for key, job in jobs.items()}, arguments.rounds
            )
            peer, ours = min((times[key] for key in peers), default=None), times["ours"]
            shown = times["float32"].shown(), peer.shown() if peer else "", ours.shown()
            row(title, f"{batch} x {length}", *shown, times["float32"] / ours, peer / ours if peer else "")

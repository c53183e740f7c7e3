"""Image towers against bf16, eager and with each layer compiled. Real shapes, random weights.

python benchmarks/vision.py [TOWER ...] [--no-compile] [--profile] [--errors]
"""

import argparse
import copy
import functools

import torch
import transformers as t
from common import header, in_turns, print_profile, row, start, wall_timer
from float_block import with_float_gemms
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.models.idefics3.modeling_idefics3 import Idefics3VisionTransformer
from transformers.models.qwen2_5_vl.modeling_qwen2_5_vl import Qwen2_5_VisionTransformerPretrainedModel as QwenTower

import hf_w8a8
from hf_w8a8.graphs import encoder as graphs


def shape(width, mlp, layers, heads, **more):
    sizes = {"hidden_size": width, "intermediate_size": mlp, "num_hidden_layers": layers, "num_attention_heads": heads}
    return sizes | more


INTERN_300M, INTERN_6B = shape(1024, 4096, 24, 16), shape(3200, 12800, 45, 25, norm_type="rms_norm")
QWEN_7B = {"depth": 32, "hidden_size": 1280, "num_heads": 16, "intermediate_size": 3420, "out_hidden_size": 3584}
AUTHORS_300M = INTERN_300M | {"image_size": 448, "norm_type": "layer_norm", "qkv_bias": True, "qk_normalization": False}
TILES = [(13, 448), (1, 448)]
# A builder, and the inputs as (images, pixels a side).
TOWERS = {
    "internvit-300m": (
        lambda: t.InternVLVisionModel(t.InternVLVisionConfig(**INTERN_300M, attention_bias=True)),
        TILES,
    ),
    "internvit-6b": (lambda: t.InternVLVisionModel(t.InternVLVisionConfig(**INTERN_6B, use_qk_norm=True)), TILES),
    "internvit-300m-authors": (
        lambda: t.AutoModel.from_config(t.AutoConfig.for_model("intern_vit_6b", **AUTHORS_300M)),
        TILES,
    ),
    "qwen2.5-vl": (lambda: QwenTower(t.Qwen2_5_VLVisionConfig(**QWEN_7B)), [(1, 1120), (1, 448)]),
    "clip-l": (
        lambda: t.CLIPVisionModel(t.CLIPVisionConfig(**shape(1024, 4096, 24, 16, image_size=336, patch_size=14))),
        [(32, 336), (1, 336)],
    ),
    "siglip-so400m": (
        lambda: t.SiglipVisionModel(t.SiglipVisionConfig(**shape(1152, 4304, 27, 16, image_size=384, patch_size=14))),
        [(32, 384), (1, 384)],
    ),
    "dinov2-l": (
        lambda: t.Dinov2Model(t.Dinov2Config(hidden_size=1024, num_hidden_layers=24, num_attention_heads=16)),
        [(64, 224), (1, 224)],
    ),
    "vit-b": (lambda: t.ViTModel(t.ViTConfig()), [(128, 224), (1, 224)]),
    "smolvlm-256m": (
        lambda: Idefics3VisionTransformer(
            t.Idefics3VisionConfig(**shape(768, 3072, 12, 12, image_size=512, patch_size=16))
        ),
        [(13, 512), (1, 512)],
    ),
}


def inputs_for(tower, images, side):
    if not isinstance(tower, QwenTower):
        return (torch.randn(images, 3, side, side, device="cuda", dtype=torch.bfloat16),)
    grid = torch.tensor([[1, side // 14, side // 14]] * images, device="cuda")
    return torch.randn(images * (side // 14) ** 2, 1176, device="cuda", dtype=torch.bfloat16), grid


def with_compiled_layers(tower):
    tower = copy.deepcopy(tower)
    for module in tower.modules():
        if isinstance(module, GradientCheckpointingLayer):
            module.compile(dynamic=False)
    return tower


def without_graph(call):
    """As for a size that comes for the first time."""
    limit, graphs.MAX_WORK = graphs.MAX_WORK, 0
    call()
    graphs.MAX_WORK = limit


def print_errors(eager, ours, inputs):
    exact, wide_inputs = copy.deepcopy(eager).float(), (inputs[0].float(), *inputs[1:])
    expected = exact(*wide_inputs)[0]
    results = {"bf16": eager(*inputs)[0], "ours": ours(*inputs)[0]}
    results["ours in float32"] = hf_w8a8.quantize(exact)(*wide_inputs)[0]
    errors = (f"{key} {(result - expected).norm() / expected.norm():.1%}" for key, result in results.items())
    print("    distance from float32:", ", ".join(errors))


def measure(name, compiles, profiles, errors):
    build, sizes = TOWERS[name]
    with torch.device("cuda"):
        eager = build().to(torch.bfloat16).eval()
    ours = hf_w8a8.quantize(copy.deepcopy(eager))
    towers = {"eager": eager, "ours": ours}
    if isinstance(eager, QwenTower):  # its loop over windows does not compile into one graph
        towers["our block in bf16"] = with_float_gemms(ours)
    elif compiles:
        torch.compiler.reset()
        towers["compiled"] = with_compiled_layers(eager)
    for images, side in sizes:
        inputs = inputs_for(eager, images, side)
        calls = {key: lambda tower=tower, inputs=inputs: tower(*inputs) for key, tower in towers.items()}
        calls["ours without a graph"] = functools.partial(without_graph, calls["ours"])
        # Two calls give ours its graph, and `wall_timer` makes a third.
        for call in 2 * [*calls.values()]:
            call()
        times = in_turns({key: wall_timer(call, "cuda") for key, call in calls.items()}, rounds=9)
        peers = (f"{key} {time.shown()} ({time / times['ours']:.2f}x)" for key, time in times.items() if key != "ours")
        row(name, f"{images} x {side}", times["ours"].shown(), ", ".join(peers))
        if profiles:
            print_profile(calls["ours"])
    if errors:
        print_errors(eager, ours, inputs)
    result = hf_w8a8.summary(ours)
    print(f"    fused {result.fusion}; graphs: {result.tower_graphs}; {result.bytes_after / result.bytes_before:.3f}x")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("towers", nargs="*", default=list(TOWERS), help=", ".join(TOWERS))
    parser.add_argument("--no-compile", action="store_true")
    parser.add_argument("--profile", action="store_true", help="the GPU's milliseconds in each of our kernels")
    parser.add_argument("--errors", action="store_true", help="of the last hidden states, on one image")
    arguments = parser.parse_args()
    start("cuda")
    header("Milliseconds", "tower", "images x pixels", "ours", "others (ours is faster by)")
    for name in arguments.towers:
        measure(name, not arguments.no_compile, arguments.profile, arguments.errors)

"""What each process checks under torchrun. `test_tensor_parallel.py` starts it, once for all cases.

Arguments: a folder that the processes share, the device, and the cases to run, if not all.
"""

import contextlib
import datetime
import faulthandler
import functools
import os
import sys
import warnings
from pathlib import Path

import peft
import pytest
import torch
import torch.distributed as dist
import transformers as t
from safetensors.torch import load_file
from transformers.distributed import DistributedConfig

import hf_w8a8
from hf_w8a8 import W8A8Config
from hf_w8a8.compat.parallel import local
from hf_w8a8.quantizer.fast_paths import switch_off
from tests.support import decoders, internlm, internvl, interpreter, models, replay, towers
from tests.support.oracle import relative_error

ROOT, DEVICE = Path(sys.argv[1]), sys.argv[2]
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2}
# No split of WHOLE_BLOCKS cuts a block of the rotation. Those of CUT_BLOCKS do, and its MLP is padded and odd.
FLOAT = {"use_kernels": False}  # on a GPU, a float model would download some
WHOLE_BLOCKS = HEADS | {"hidden_size": 128, "intermediate_size": 256, "initializer_range": 0.06}
CUT_BLOCKS = HEADS | {"hidden_size": 192, "intermediate_size": 301, "initializer_range": 0.05}
# transformers 5.17 has no `ep_size`, and divides each expert unless it is asked for expert parallelism.
HAS_EP_SIZE = hasattr(DistributedConfig, "ep_size")
WHOLE_EXPERTS = {"tp_size": 2} | ({"ep_size": 2} if HAS_EP_SIZE else {"enable_expert_parallel": True})
DIVIDED_EXPERTS = {
    "model.layers.*.mlp.experts.gate_up_proj": "packed_colwise",
    "model.layers.*.mlp.experts.down_proj": "rowwise",
    "model.layers.*.mlp.experts": "moe_tp_experts",
}
BIASES = {"attention_bias": True, "mlp_bias": True}


def written(name, write):
    """The folder, once the first process has written it."""
    folder = ROOT / name
    if dist.get_rank() == 0 and not folder.exists():
        write(folder)
    dist.barrier()
    return folder


def folder_of(name, model):
    return written(name, model.save_pretrained)


def alone(kind, folder, config=None, **options):
    return kind.from_pretrained(folder, quantization_config=config, device_map=DEVICE, **options)


def split(kind, folder, config=None, plan="auto", **options):
    options.setdefault("distributed_config", DistributedConfig(tp_plan=plan))
    return kind.from_pretrained(folder, quantization_config=config, **options)


@torch.no_grad()
def text_logits(model):
    return model(input_ids=models.ids(4, 24).to(DEVICE)).logits


def code_bytes(model):
    """By their storage, so that a view of a whole tensor would show."""
    codes = [local(parameter) for parameter in model.parameters() if parameter.dtype == torch.int8]
    in_file = sum(tensor.nbytes for tensor in codes if not tensor.untyped_storage().resizable())
    # The halves of a stored tensor that transformers cuts in two share their storage.
    storages = {storage.data_ptr(): storage for storage in (tensor.untyped_storage() for tensor in codes)}
    return in_file + sum(storage.nbytes() for storage in storages.values() if storage.resizable())


def compare(name, model, config=None, run=text_logits, share=0.5, folder=None, **options):
    """From the float files and from the INT8 ones: as close to float as one process is, on `share` of its codes."""
    kind, folder, config = type(model), folder or folder_of(name, model), config or W8A8Config()
    expected, single = run(model.to(DEVICE)), alone(kind, folder, config)
    saved = folder_of(f"{name}-int8", single)
    from_float, from_saved = split(kind, folder, config, **options), split(kind, saved, **options)
    result = run(from_float)
    assert torch.equal(result, run(from_saved))
    switch_off(from_float)
    assert relative_error(result, run(from_float)) <= 0.02 * (DEVICE != "cpu"), name  # the CPU keeps its bits
    ours, theirs = relative_error(result, expected), relative_error(run(single), expected)
    assert 0 < ours < 1.1 * theirs < 0.1, (name, ours, theirs)
    held = code_bytes(from_float) / code_bytes(single)
    assert code_bytes(from_float) == code_bytes(from_saved) and held <= share, (name, held)

    for index, each in enumerate((from_float, from_saved)):
        each.save_pretrained(ROOT / f"{name}-again-{index}")
        again, first = (load_file(path / "model.safetensors") for path in (ROOT / f"{name}-again-{index}", saved))
        if "lm_head.weight" in again.keys() - first.keys():  # transformers gathers a tied head a second time
            first["lm_head.weight"] = first["model.embed_tokens.weight"]
        torch.testing.assert_close(again, first, rtol=0, atol=0)
    return from_saved, single


def whole_blocks():
    model, single = compare("whole", decoders.build(**WHOLE_BLOCKS))
    query, down = model.model.layers[0].self_attn.q_proj, model.model.layers[0].mlp.down_proj
    whole, rank = single.model.layers[0], dist.get_rank()
    assert torch.equal(query.weight_scale, whole.self_attn.q_proj.weight_scale.chunk(2)[rank])
    assert torch.equal(down.weight_scale, whole.mlp.down_proj.weight_scale)
    assert torch.equal(down.weight, whole.mlp.down_proj.weight.chunk(2, 1)[rank])
    assert torch.equal(text_logits(alone(type(model), ROOT / "whole-again-0")), text_logits(single))

    ours, theirs = hf_w8a8.summary(model), hf_w8a8.summary(single)
    assert ours.layers[0].path.endswith("outputs split 2 ways") and ours.layers[3].path.endswith("inputs split 2 ways")
    assert ours.layers[0].bytes_after * 2 == theirs.layers[0].bytes_after + query.input_divisor.nbytes
    assert ours.layers[3].bytes_before * 2 == theirs.layers[3].bytes_before
    assert ours.fusion == "2 of 2"

    older_spelling = type(model).from_pretrained(ROOT / "whole", quantization_config=W8A8Config(), tp_plan="auto")
    assert torch.equal(text_logits(older_spelling), text_logits(model))


def cut_blocks():
    compare("cut", decoders.build(**CUT_BLOCKS | BIASES), share=0.55)


def without_rotation():
    model = decoders.build(**CUT_BLOCKS | BIASES, tie_word_embeddings=True)
    _, single = compare("plain", model, W8A8Config(rotate=False), share=0.502)
    assert torch.equal(text_logits(alone(type(model), ROOT / "plain-again-0")), text_logits(single))


def calibrated():
    model = decoders.build(**CUT_BLOCKS | BIASES)
    calibration = hf_w8a8.calibrate(model, [models.ids(8, 24)], alpha=0.5)
    for activations, rotate in (("dynamic", True), ("static", True), ("static", False)):
        config = W8A8Config(["layers.1.mlp.up_proj"], calibration=calibration, activations=activations, rotate=rotate)
        compare(f"{activations}-{rotate}", model, config, share=0.56)


def gathered_outputs():
    compare("phi3", decoders.build("phi3", **CUT_BLOCKS), share=0.55)


def packed_outputs():
    plan = {"model.layers.*.mlp.gate_up_proj": "packed_colwise", "model.layers.*.mlp.down_proj": "rowwise"}
    compare("packed", decoders.build("phi3", **WHOLE_BLOCKS), share=0.67, plan=plan)


def int8_heads():
    for tied in (False, True):
        model = decoders.build(**WHOLE_BLOCKS, tie_word_embeddings=tied)
        parallel, _ = compare(f"head-{tied}", model, W8A8Config(quantize_lm_head=True))
        assert parallel.lm_head.weight.shape == (48, 128)


def attention_that_does_not_divide():
    sizes = {"num_attention_heads": 6, "num_key_value_heads": 3, "vocab_size": 97, "tie_word_embeddings": True}
    model = decoders.build(**CUT_BLOCKS | sizes)
    parallel, single = compare("odd", model, share=0.75)
    assert torch.equal(*(each.model.layers[0].self_attn.o_proj.weight for each in (parallel, single)))
    with pytest.raises(ValueError, match=r"heads of model\.layers\.0\.self_attn cannot be divided among 2"):
        split(type(model), ROOT / "odd-int8", plan={"model.layers.*.self_attn.k_proj": "colwise"})


def whole_experts():
    options = {"distributed_config": DistributedConfig(**WHOLE_EXPERTS)}
    # Attention stays whole in GPT-OSS, and in all under transformers 5.17.
    half = 0.5 if HAS_EP_SIZE else 0.82
    for family, more, share in (("mixtral", {}, half), ("qwen3_moe", {"num_experts": 6}, half), ("gpt_oss", {}, 0.61)):
        model = steadily_routed(decoders.build(family, **WHOLE_BLOCKS | more))
        parallel, single = compare(family, model, share=share, **options)
        ours, theirs = (each.model.layers[1].mlp.experts for each in (parallel, single))
        assert torch.equal(ours.down_proj_scale, theirs.down_proj_scale.chunk(2)[dist.get_rank()])
        ours, theirs = (hf_w8a8.summary(each).layers[-1] for each in (parallel, single))
        assert ours.path.endswith("experts split 2 ways")
        assert (2 * ours.bytes_before, 2 * ours.bytes_after) == (theirs.bytes_before, theirs.bytes_after)
        assert hf_w8a8.summary(parallel).fusion.startswith("2 of 2"), hf_w8a8.summary(parallel).fusion
        follows_the_forward_pass(parallel)


def divided_experts():
    model = steadily_routed(decoders.build("mixtral", **WHOLE_BLOCKS))
    compare("divided", model, share=0.56, plan=DIVIDED_EXPERTS)
    compare("default-experts", model, share=1 if HAS_EP_SIZE else 0.5)
    cut = steadily_routed(decoders.build("mixtral", **WHOLE_BLOCKS | {"intermediate_size": 96}))
    compare("divided-plain", cut, W8A8Config(rotate=False), share=0.63, plan=DIVIDED_EXPERTS)
    saved = folder_of("divided-rotated", alone(type(cut), ROOT / "divided-plain", W8A8Config()))
    for folder, config in ((ROOT / "divided-plain", W8A8Config()), (saved, None)):
        with pytest.raises(NotImplementedError, match=r"experts: .* cut a block of the rotation\. .* whole experts"):
            split(type(cut), folder, config, plan=DIVIDED_EXPERTS)


def steadily_routed(model):
    """Each token takes all experts. A near tie in a router would hide the rounding behind a far larger error."""
    config = model.config
    count = getattr(config, "num_local_experts", None) or config.num_experts
    config.num_experts_per_tok = count
    return type(model).from_pretrained(None, config=config, state_dict=model.state_dict(), **FLOAT)


def follows_the_forward_pass(model):
    output = decoders.generate(model, decoders.prompt(model, padded=False))
    with torch.no_grad():
        expected = model(output.sequences[:, :-1], use_cache=False).logits[:, -4:]
    assert relative_error(torch.stack(output.logits, 1), expected) < 0.03
    return output


def generation():
    folder = folder_of("generation", decoders.build(**WHOLE_BLOCKS))
    for kv_cache in ("int8", None):
        model = split(t.LlamaForCausalLM, folder, W8A8Config(kv_cache=kv_cache))
        cache = follows_the_forward_pass(model)[decoders.CACHE]
        assert isinstance(cache, hf_w8a8.Int8Cache) == bool(kv_cache) and cache.layers[0].keys.shape[1] == 1
    for options in ({"num_beams": 2}, {"cache_implementation": "static", "disable_compile": True}):
        uncached = decoders.generate(model, num_beams=options.get("num_beams", 1), use_cache=False)
        assert torch.equal(decoders.generate(model, **options).sequences, uncached.sequences)


def graphs():
    """Also where only one process has a graph: then neither may send more or other tensors than without."""
    if DEVICE == "cpu" and not interpreter.INTERPRETED:
        return
    experts = {"distributed_config": DistributedConfig(**WHOLE_EXPERTS)}
    for index, (family, sizes, options) in enumerate(
        [
            ("llama", WHOLE_BLOCKS | BIASES | {"tie_word_embeddings": True}, {}),
            ("qwen3", {}, {}),
            ("mixtral", WHOLE_BLOCKS, experts),
        ]
    ):
        original = decoders.build(family, **sizes)
        original = steadily_routed(original) if options else original
        model = split(type(original), folder_of(f"graphs-{index}", original), W8A8Config(), **options)
        expected = decoders.generate(model, tokens=5, disable_compile=True)
        for hooked in (0, 1, None):
            layer = model.model.layers[1].self_attn.o_proj
            with (
                layer.register_forward_hook(lambda *_: None) if dist.get_rank() == hooked else contextlib.nullcontext()
            ):
                decoders.assert_same(decoders.generate(model, tokens=5), expected)
        report = hf_w8a8.summary(model)
        assert (
            report.fusion.startswith("2 of 2") and report.prompt_graphs == "none (the model is split across processes)"
        )
        assert report.graphs == "1 captured"
        stopped = decoders.generate(model, tokens=5, eos_token_id=expected.sequences[:, 10].tolist()).sequences
        assert stopped.shape[1] <= 11 and torch.equal(stopped[:, :10], expected.sequences[:, :10])


def continuous_batching():
    model, prompts = (
        split(t.LlamaForCausalLM, folder_of("batching", decoders.build(**WHOLE_BLOCKS)), W8A8Config()),
        models.ids(3, 9),
    )
    expected = model.generate(prompts.to(DEVICE), max_new_tokens=4, do_sample=False)[:, 9:].tolist()
    greedy = t.GenerationConfig(max_new_tokens=4, do_sample=False, eos_token_id=-1)
    sizes = t.ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=64, use_cuda_graph=False)
    results = model.generate_batch(prompts.tolist(), greedy, sizes, progress_bar=False)
    assert [result.generated_tokens for result in results.values()] == expected


def compiled():
    folder = folder_of("compiled", decoders.build(**CUT_BLOCKS | {"num_hidden_layers": 1}))
    model = split(t.LlamaForCausalLM, folder, W8A8Config())
    assert relative_error(text_logits(torch.compile(model, backend="eager")), text_logits(model)) < 0.01


def sixteen_bits():
    """The files of this model have other names than its modules, which transformers 5.17 takes for no cast."""
    model = decoders.build("llava")
    saved = folder_of("cast", hf_w8a8.quantize(decoders.build("llava")))
    parallel = split(type(model), saved, dtype=torch.bfloat16)
    assert {local(each).dtype for each in parallel.parameters()} == {torch.bfloat16, torch.int8}
    assert relative_error(text_logits(parallel), text_logits(model.to(DEVICE))) < 0.08


def gradients():
    model, embeddings = decoders.build(**CUT_BLOCKS), models.floats(2, 9, 192).to(DEVICE).requires_grad_()
    parallel = split(type(model), folder_of("gradients", model), W8A8Config())
    losses = (each(inputs_embeds=embeddings).logits.square().sum() for each in (parallel, model.to(DEVICE)))
    assert relative_error(*(torch.autograd.grad(loss, embeddings)[0] for loss in losses)) < 0.05


def composite_models():
    @torch.no_grad()
    def run(model):
        return model(**decoders.prompt(model, padded=False)).logits

    text = decoders.SMALL | WHOLE_BLOCKS
    tower = t.CLIPVisionConfig(**models.IMAGES | {"hidden_size": 128, "intermediate_size": 256})
    config = t.LlavaConfig(vision_config=tower, text_config=t.LlamaConfig(**text), image_token_index=95)
    model, _ = compare("llava", t.LlavaForConditionalGeneration(config).eval(), run=run, share=0.53)
    assert "split" in next(layer.path for layer in hf_w8a8.summary(model).layers if layer.name.endswith("mlp.fc2"))
    model, _ = compare("qwen_vl", decoders.build("qwen2_5_vl"), run=run, share=0.9)
    assert len(model.model.visual.blocks[0].mlp.gate_proj.weight) == 16


def image_towers():
    @torch.no_grad()
    def run(tower):
        return tower(**towers.inputs(tower, count=4))[0]

    for family in ("siglip", "dinov2_swiglu", "internvl_rms"):
        compare(family, towers.build(family), run=run, share=0.95)
    tower = towers.stand_in(hidden_size=160, num_attention_heads=5, intermediate_size=640)
    parallel, single = compare("five_heads", internvl.randomized(tower), run=run, share=0.7)
    (ours, theirs) = (each.encoder.layers[0] for each in (parallel, single))
    assert torch.equal(ours.attn.qkv.weight, theirs.attn.qkv.weight) and ours.mlp.fc2.weight.shape == (160, 320)


def stand_ins():
    for kind in ("internlm", "internlm2"):
        folder = written(kind, functools.partial(internlm.write, kind=kind))
        compare(kind, t.AutoModelForCausalLM.from_pretrained(folder, **FLOAT), share=0.7, folder=folder)

    @torch.no_grad()
    def run(model):
        ids = torch.cat([torch.full((3, 4), internvl.CONTEXT), models.ids(3, 16)], 1).to(DEVICE)
        model.img_context_token_id = internvl.CONTEXT
        return model(internvl.tiles().to(DEVICE), ids).logits

    folder = written("internvl", functools.partial(internvl.write, kind="internlm2"))
    compare("internvl", t.AutoModel.from_pretrained(folder, **FLOAT), run=run, share=0.75, folder=folder)


def refusals():
    kind, folder = t.LlamaForCausalLM, folder_of("refusals", decoders.build(**WHOLE_BLOCKS | BIASES))
    model = split(kind, folder, W8A8Config())
    with pytest.raises(NotImplementedError, match="split across processes cannot be dequantized"):
        model.dequantize()
    with pytest.raises(NotImplementedError, match="split across processes cannot load a state dict"):
        model.load_state_dict(model.state_dict())
    with pytest.raises(NotImplementedError, match="takes no adapter: it is split"):
        peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"]))
    with pytest.raises(NotImplementedError, match="FSDP"):
        split(kind, folder, W8A8Config(), distributed_config=DistributedConfig(fsdp_size=2))
    with pytest.raises(NotImplementedError, match="up_proj: a packed style"):
        split(kind, folder, W8A8Config(), plan={"model.layers.*.mlp.up_proj": "packed_colwise"})
    with pytest.raises(ValueError, match=r"gate_proj.weight has shape \(256, 128\)"):
        split(kind, folder, W8A8Config(), intermediate_size=128)
    damaged = decoders.build(**WHOLE_BLOCKS)
    damaged.model.layers[1].mlp.up_proj.weight.data[0, 0] = torch.nan  # in the first process's part alone
    with pytest.raises(ValueError, match=r"up_proj\.weight holds NaN"):
        split(kind, folder_of("damaged", damaged), W8A8Config())
    with pytest.raises(NotImplementedError, match="split across processes cannot be calibrated"):
        hf_w8a8.calibrate(split(kind, folder, **FLOAT), [models.ids(2, 9)])
    with pytest.raises(ValueError, match="the model is sharded"):
        hf_w8a8.quantize(split(kind, folder, **FLOAT))
    with pytest.raises(NotImplementedError, match="Partial LoRA"):
        split(t.AutoModel, written("composer", functools.partial(internlm.write, kind="vl")), W8A8Config())


CASES = [
    whole_blocks,
    cut_blocks,
    without_rotation,
    calibrated,
    gathered_outputs,
    packed_outputs,
    int8_heads,
    attention_that_does_not_divide,
    whole_experts,
    divided_experts,
    generation,
    graphs,
    continuous_batching,
    compiled,
    sixteen_bits,
    gradients,
    composite_models,
    image_towers,
    stand_ins,
    refusals,
]


def gather_through_the_host():
    """With GPU tensors, gloo crashes in these two. NCCL would refuse two processes on one GPU."""
    collectives = torch.ops._c10d_functional

    def on_host(operator, tensor, *arguments):
        return collectives.wait_tensor(operator(tensor.cpu(), *arguments)).to(tensor.device)

    for name in ("all_gather_into_tensor", "reduce_scatter_tensor"):
        torch.library.impl(f"_c10d_functional::{name}", "CUDA", functools.partial(on_host, getattr(collectives, name)))


def refuse_hub_kernels(model, use_kernels, *unused, **more):
    """On any device, so that a load which would need the network on a GPU shows without one."""
    assert not use_kernels, f"{type(model).__name__} asks for kernels from the Hub"


if __name__ == "__main__":
    faulthandler.enable()
    t.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    if DEVICE == "cpu":  # transformers would choose the accelerator that torch was built for, present or not
        torch._C._get_accelerator = lambda: torch.device("cpu")
    else:
        gather_through_the_host()
    if interpreter.INTERPRETED:
        interpreter.install(patch := pytest.MonkeyPatch())
        replay.install(patch)
    t.PreTrainedModel.set_use_kernels = refuse_hub_kernels
    os.environ["LOCAL_RANK"] = "0"  # both processes use the first GPU, which gloo allows
    dist.init_process_group(
        "cpu:gloo,cuda:gloo" if DEVICE == "cuda" else "gloo", timeout=datetime.timedelta(seconds=180)
    )
    for case in CASES:
        if case.__name__ in sys.argv[3:] or not sys.argv[3:]:
            torch.manual_seed(0)
            case()  # a failure ends both processes at once, where going on would leave one waiting
    dist.destroy_process_group()
    print("all cases passed")

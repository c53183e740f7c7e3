"""Tiny OPT models with outlier channels, and both all-INT8 schemes in float64, sharing no code with the package."""

import torch
import torch.nn.functional as F
import transformers as t

from benchmarks.quality import plant_outliers
from hf_w8a8 import W8A8Config, calibrate, quantize
from tests.support import models

SIZES = {"hidden_size": 64, "ffn_dim": 160, "num_hidden_layers": 2, "num_attention_heads": 2, "init_std": 0.12}
VARIANTS = {
    "pre_norm": {},
    "post_norm": {"do_layer_norm_before": False, "word_embed_proj_dim": 32},  # as OPT-350m
    "gelu": {"activation_function": "gelu", "num_attention_heads": 4, "enable_bias": False},  # as Galactica
}
SAMPLES = models.ids(8, 2, 60)


def build(variant="pre_norm", **more):
    torch.manual_seed(0)
    config = t.OPTConfig(**SIZES | models.TOKENS | {"max_position_embeddings": 400} | VARIANTS[variant] | more)
    model = t.OPTForCausalLM(config).eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith(".bias") or "norm" in name:
                parameter += 0.2 * torch.randn_like(parameter)
    model.generation_config.update(eos_token_id=None)
    return plant_outliers(model) if config.do_layer_norm_before else model


def all_int8(model, **options):
    return W8A8Config(activations="static", rotate=False, calibration=calibrate(model, SAMPLES), **options)


def quantized(variant="pre_norm", device="cpu", dtype=torch.float32, **options):
    model = build(variant)
    config = all_int8(model, **options)
    return quantize(model.to(device, dtype), config)


def _heads(rows, config):
    return rows.unflatten(-1, (config.num_attention_heads, -1)).transpose(1, 2)


def _causal(scores):
    return scores.masked_fill(torch.ones_like(scores).triu(1) > 0, -torch.inf)


def _embedded(tensors, ids):
    tokens, positions = (tensors[f"model.decoder.embed_{kind}.weight"] for kind in ("tokens", "positions"))
    return tokens[ids], positions[2 : 2 + ids.shape[1]]


def _norm(tensors, name, x):
    return F.layer_norm(x, x.shape[-1:], tensors[f"{name}.weight"], tensors[f"{name}.bias"])


def _logits(tensors, x):
    return x @ tensors["model.decoder.embed_tokens.weight"].T


def simulate(model, ids):
    """Our scheme, from a quantized model's tensors."""
    tensors, config = {name: item.cpu().double() for name, item in model.state_dict().items()}, model.config

    def codes(x, scale):
        return (x / tensors[scale]).round().clamp(-127, 127)

    def linear(name, x):
        inputs = codes(x / tensors.get(f"{name}.input_divisor", 1), f"{name}.input_scale")
        scale = tensors[f"{name}.input_scale"] * tensors[f"{name}.weight_scale"].T
        return inputs @ tensors[f"{name}.weight"].T * scale + tensors.get(f"{name}.bias", 0)

    def attention(name, x):
        q, k, v = (_heads(codes(linear(f"{name}.{p}_proj", x), f"{name}.{p}_scale"), config) for p in "qkv")
        scores = _causal(q @ k.mT * tensors[f"{name}.q_scale"] * tensors[f"{name}.k_scale"] / q.shape[-1] ** 0.5)
        weights = (16383 * (scores - scores.amax(-1, keepdim=True)).exp()).round()
        means = weights @ v / weights.sum(-1, keepdim=True) * tensors[f"{name}.v_scale"]
        return linear(f"{name}.out_proj", means.transpose(1, 2).flatten(2))

    def mlp(name, x):
        return linear(f"{name}.fc2", getattr(F, config.activation_function)(linear(f"{name}.fc1", x)))

    projects = config.word_embed_proj_dim != config.hidden_size
    x, positions = _embedded(tensors, ids)
    x = (linear("model.decoder.project_in", x) if projects else x) + positions
    for block in (f"model.decoder.layers.{index}" for index in range(config.num_hidden_layers)):
        for step, name, norm in ((attention, f"{block}.self_attn", "self_attn"), (mlp, block, "final")):
            norm = f"{block}.{norm}_layer_norm"
            if config.do_layer_norm_before:
                x = x + step(name, _norm(tensors, norm, x))
            else:
                x = _norm(tensors, norm, x + step(name, x))
    x = _norm(tensors, "model.decoder.final_layer_norm", x) if config.do_layer_norm_before else x
    return _logits(tensors, linear("model.decoder.project_out", x) if projects else x)


@torch.no_grad()
def ranges_of(model, samples=SAMPLES):
    """The largest magnitude of each input channel and of each output channel, by the name of the linear layer."""
    inputs, outputs = {}, {}

    def watch(name, layer):
        def note(_, args, output):
            for records, tensor in ((inputs, args[0]), (outputs, output)):
                largest = tensor.flatten(0, -2).abs().amax(0)
                records[name] = torch.maximum(records.get(name, largest), largest)

        return layer.register_forward_hook(note)

    hooks = [watch(name, layer) for name, layer in model.named_modules() if isinstance(layer, torch.nn.Linear)]
    for ids in samples:
        model(ids)
    for hook in hooks:
        hook.remove()
    return inputs, outputs


def export(model, samples=SAMPLES):
    """The tensors of a published checkpoint: alpha 0.5 at the norms, and one scale for each tensor, weights too."""
    tensors = {name: item.clone() for name, item in model.state_dict().items() if name != "lm_head.weight"}
    inputs, outputs = ranges_of(model, samples)

    def store(name, of_input, of_output=None, factor=1.0):
        weight, bias = tensors[f"{name}.weight"] * factor, tensors[f"{name}.bias"] * factor
        of_weight, of_bias = weight.abs().max() / 127, bias.abs().max() / 127
        tensors[f"{name}.weight"] = (weight / of_weight).round().to(torch.int8)
        tensors[f"{name}.a"] = of_input * of_weight / (of_output or 1)
        if of_output:
            tensors[f"{name}.bias"], tensors[f"{name}.b"] = (bias / of_bias).round().to(torch.int8), of_bias / of_output

    def smooth(norm, readers):
        of_weights = torch.cat([tensors[f"{name}.weight"] for name in readers]).abs().amax(0)
        divisor = (inputs[readers[0]] / of_weights).sqrt()
        scale = (inputs[readers[0]] / divisor).max() / 127
        for name in readers:
            tensors[f"{name}.weight"] *= divisor
        for kind in ("weight", "bias"):
            tensors[f"{norm}.{kind}"] /= divisor * scale
        return scale

    scaling = (model.config.hidden_size // model.config.num_attention_heads) ** -0.5
    for block in (f"model.decoder.layers.{index}" for index in range(model.config.num_hidden_layers)):
        names = [f"{block}.self_attn.{part}_proj" for part in ("q", "k", "v", "out")]
        of_normed, factors = smooth(f"{block}.self_attn_layer_norm", names[:3]), (scaling, 1.0, 1.0)
        q, k, v = scales = [outputs[name].max() * factor / 127 for name, factor in zip(names, factors, strict=False)]
        for name, scale, factor in zip(names, scales, factors, strict=False):
            store(name, of_normed, scale, factor)
        of_means, of_hidden = inputs[names[3]].max() / 127, inputs[f"{block}.fc2"].max() / 127
        tensors |= {f"{block}.self_attn.qk_bmm.a": q * k, f"{block}.self_attn.pv_bmm.a": v / (127 * of_means)}
        store(names[3], of_means)
        store(f"{block}.fc1", smooth(f"{block}.final_layer_norm", [f"{block}.fc1"]), of_hidden)
        store(f"{block}.fc2", of_hidden)
    return tensors


def simulate_original(exported, config, ids, steps=127):
    """The runtime of the published checkpoints, which rounds probabilities to 127 `steps`."""
    tensors = {name: item.double() for name, item in exported.items()}

    def saturated(x):
        return x.round().clamp(-128, 127)

    def linear(name, codes):
        bias = tensors.get(f"{name}.b", 1) * tensors[f"{name}.bias"]
        return tensors[f"{name}.a"] * (codes @ tensors[f"{name}.weight"].T) + bias

    x = sum(_embedded(tensors, ids))
    for block in (f"model.decoder.layers.{index}" for index in range(config.num_hidden_layers)):
        name, normed = f"{block}.self_attn", saturated(_norm(tensors, f"{block}.self_attn_layer_norm", x))
        q, k, v = (_heads(saturated(linear(f"{name}.{part}_proj", normed)), config) for part in "qkv")
        weights = (_causal(tensors[f"{name}.qk_bmm.a"] * (q @ k.mT)).softmax(-1) * steps).round() * 127 / steps
        x = x + linear(
            f"{name}.out_proj", saturated(tensors[f"{name}.pv_bmm.a"] * weights @ v).transpose(1, 2).flatten(2)
        )
        hidden = linear(f"{block}.fc1", saturated(_norm(tensors, f"{block}.final_layer_norm", x)))
        x = x + linear(f"{block}.fc2", saturated(hidden).relu())
    return _logits(tensors, _norm(tensors, "model.decoder.final_layer_norm", x))

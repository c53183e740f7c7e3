"""Tiny random image towers of each fused family, with inputs for them."""

import functools

import torch
import torch.nn.functional as F
import transformers as t
from transformers.models.idefics3.modeling_idefics3 import Idefics3VisionTransformer
from transformers.models.qwen2_5_vl.modeling_qwen2_5_vl import Qwen2_5_VisionTransformerPretrainedModel
from transformers.models.qwen2_vl.modeling_qwen2_vl import Qwen2VisionTransformerPretrainedModel, Qwen2VLVisionConfig
from transformers.models.qwen3_5.configuration_qwen3_5 import Qwen3_5VisionConfig
from transformers.models.qwen3_vl.configuration_qwen3_vl import Qwen3VLVisionConfig
from transformers.models.smolvlm.modeling_smolvlm import SmolVLMVisionTransformer

from tests.support import decoders, models

IMAGES = models.IMAGES
DINO = {name: value for name, value in IMAGES.items() if name != "intermediate_size"}
QWEN = {"depth": 2, "hidden_size": 160, "num_heads": 2, "intermediate_size": 100, "out_hidden_size": 64}
QWEN3 = QWEN | {"patch_size": 2, "num_position_embeddings": 16}
GEMMA4 = {"hidden_size": 64, "intermediate_size": 100, "num_hidden_layers": 2, "num_attention_heads": 2, "head_dim": 32}
GEMMA4 |= {"num_key_value_heads": 2, "patch_size": 2, "pooling_kernel_size": 2, "position_embedding_size": 8}
QWEN |= {"patch_size": 2, "window_size": 8, "fullatt_block_indexes": [1]}
# Two images that end in partial windows, and a video.
GRID = ((1, 6, 10), (1, 2, 4), (2, 4, 6))


def stand_in(**fields):
    return t.AutoModel.from_config(t.AutoConfig.for_model("intern_vit_6b", **IMAGES | fields))


TOWERS = {
    "clip": lambda: t.CLIPVisionModel(t.CLIPVisionConfig(**IMAGES)),
    "siglip": lambda: t.SiglipVisionModel(t.SiglipVisionConfig(**IMAGES)),
    "idefics3": lambda: Idefics3VisionTransformer(t.Idefics3VisionConfig(**IMAGES)),
    "smolvlm": lambda: SmolVLMVisionTransformer(t.SmolVLMVisionConfig(**IMAGES)),
    "vit": lambda: t.ViTModel(t.ViTConfig(**IMAGES, qkv_bias=False)),
    "dinov2": lambda: t.Dinov2Model(t.Dinov2Config(**DINO)),
    "dinov2_swiglu": lambda: t.Dinov2Model(t.Dinov2Config(**DINO, use_swiglu_ffn=True)),
    "internvl": lambda: t.InternVLVisionModel(t.InternVLVisionConfig(**IMAGES, attention_bias=True)),
    "internvl_rms": lambda: t.InternVLVisionModel(
        t.InternVLVisionConfig(**IMAGES, norm_type="rms_norm", use_qk_norm=True, use_mean_pooling=False)
    ),
    "intern_vit": functools.partial(stand_in, norm_type="layer_norm", qkv_bias=True, qk_normalization=False),
    "intern_vit_rms": functools.partial(stand_in, norm_type="rms_norm", qkv_bias=False, qk_normalization=True),
    "qwen2_5_vl": lambda: Qwen2_5_VisionTransformerPretrainedModel(t.Qwen2_5_VLVisionConfig(**QWEN)),
    "qwen2_vl": lambda: Qwen2VisionTransformerPretrainedModel(
        Qwen2VLVisionConfig(depth=2, embed_dim=160, hidden_size=64, num_heads=2, mlp_ratio=1, patch_size=2)
    ),
    "qwen3_vl": lambda: t.Qwen3VLVisionModel(Qwen3VLVisionConfig(**QWEN3, deepstack_visual_indexes=[0])),
    "qwen3_5": lambda: t.Qwen3_5VisionModel(Qwen3_5VisionConfig(**QWEN3)),
    "gemma4": lambda: t.Gemma4VisionModel(t.Gemma4VisionConfig(**GEMMA4)),
    "gemma4_clipped": lambda: t.Gemma4VisionModel(t.Gemma4VisionConfig(**GEMMA4, use_clipped_linears=True)),
}


def build(family):
    """The default weights would hide mistakes: attention is nearly uniform, and vectors are constant."""
    torch.manual_seed(0)
    tower = TOWERS[family]().eval()
    with torch.no_grad():
        for parameter in tower.parameters():
            if parameter.ndim == 1:
                parameter += 0.2 * torch.randn_like(parameter)
            else:
                parameter.normal_(std=parameter[0].numel() ** -0.5)
        for name, tensor in tower.state_dict().items():
            if family.startswith("gemma4") and name.endswith("q_norm.weight"):  # its scores have no other factor
                tensor *= 0.2
            elif name.endswith(("put_min", "put_max")):
                tensor.fill_(1.5 if name.endswith("max") else -1.5)
    return tower


def pair(family, device="cpu", **options):
    return decoders.pair(model=build(family), device=device, **options)


def inputs(tower, count=2, grid=GRID, seed=0):
    generator, like = torch.Generator().manual_seed(seed), (tower.device, tower.dtype)
    if isinstance(tower, t.Gemma4VisionModel):  # its last patches are padding
        places = F.pad(torch.cartesian_prod(torch.arange(4), torch.arange(4)), (0, 0, 0, 4), value=-1)
        pixels = torch.rand(count, 20, 12, generator=generator).to(*like)
        return {"pixel_values": pixels, "pixel_position_ids": places.repeat(count, 1, 1).to(tower.device)}
    if not hasattr(tower, "merger"):
        return {"pixel_values": torch.randn(count, 3, 32, 32, generator=generator).to(*like)}
    patches = torch.randn(sum(frames * h * w for frames, h, w in grid), 24, generator=generator)
    return {"hidden_states": patches.to(*like), "grid_thw": torch.tensor(grid, device=tower.device)}


def tensors_of(output):
    """All that a tower returns, as one vector."""
    return torch.cat([tensor.flatten() for tensor in torch.utils._pytree.tree_leaves(output) if tensor is not None])

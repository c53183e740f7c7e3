"""Which checkpoints the plugin takes, and which of vLLM's layers are INT8 in them."""

import importlib
import re
import sys
from typing import Any

import torch
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

from hf_w8a8_vllm import METHOD
from hf_w8a8_vllm.stored import Stored


def _import_package() -> None:
    """vLLM has classes of its own for InternLM, so ours stay out of its way."""
    if "hf_w8a8" not in sys.modules:
        importlib.import_module("hf_w8a8").set_stand_ins(False)


class W8A8VllmConfig(QuantizationConfig):
    def __init__(self, entry: dict[str, Any]) -> None:
        super().__init__()
        _import_package()
        from hf_w8a8.checkpoint import format

        options = format.read_options(entry)
        if format.is_imported(entry):
            raise ValueError("This model came from another tool's checkpoint. Serve that, or hf_w8a8.export this one.")
        self.rotate: bool = options["rotate"]
        self.has_folds = format.is_folded(entry) or bool(options.get("calibration"))
        self.stored = Stored({})

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: dict[str, Any], user_quant: str | None, hf_config: Any = None
    ) -> str | None:
        """What vLLM's own kernels can run anywhere stays with them, unless `--quantization` names us."""
        if not isinstance(options := hf_quant_cfg.get(METHOD), dict):
            return None
        groups = (hf_quant_cfg.get("config_groups") or {}).values()
        needs_us = options.get("rotate") or any((group.get("weights") or {}).get("actorder") for group in groups)
        is_ours = needs_us and user_quant is None and not options.get("imported")
        return METHOD if user_quant == METHOD or is_ours else None

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "W8A8VllmConfig":
        return cls(config)

    def get_name(self) -> str:
        return METHOD

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, torch.float32]

    @classmethod
    def get_min_capability(cls) -> int:
        return 80

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    def maybe_update_config(self, model_name: str, hf_config: Any = None, revision: str | None = None) -> None:
        from vllm.transformers_utils.config import get_safetensors_params_metadata

        headers = get_safetensors_params_metadata(model_name, revision=revision)
        self.stored = Stored({name: header["dtype"] for name, header in headers.items() if "dtype" in header})

    def apply_vllm_mapper(self, hf_to_vllm_mapper: Any) -> None:
        self.stored.rename(hf_to_vllm_mapper.apply_list)

    def get_checkpoint_weight_mapper(self) -> Any:
        """vLLM passes on only those tensors of a mixture that belong to some expert."""
        from vllm.model_executor.models.utils import WeightsMapper

        divisor = {".experts.input_divisor": f".experts.0.{self.stored.first_of_experts()}.input_divisor"}
        # We read whole stacks ourselves. A composite model has changed the beginnings of their names by now.
        endings = {re.escape(re.sub(r".*(?=\.\d+\.)", "", name)) for name in self.stored.in_stacks}
        dropped = {re.compile(f"({'|'.join(sorted(endings))})$"): None} if endings else {}
        return WeightsMapper(orig_to_new_regex=dropped, orig_to_new_suffix=divisor)

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        _import_package()  # a worker gets this object by pickle
        from vllm.config import get_current_vllm_config
        from vllm.model_executor.layers.fused_moe import RoutedExperts
        from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
        from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

        from hf_w8a8_vllm.experts import W8A8ExpertsMethod
        from hf_w8a8_vllm.linear import W8A8LinearMethod

        if self.has_folds and get_current_vllm_config().lora_config is not None:
            raise ValueError(
                "This checkpoint's channels are rescaled, which vLLM's adapters would not know. Merge the adapter "
                "first, or quantize with the rotation and without a calibration."
            )
        if isinstance(layer, RoutedExperts):
            if (extras := self.stored.claim_experts(prefix)) is not None:
                return W8A8ExpertsMethod(layer.moe_config, self.rotate, extras, self.stored, prefix)
        elif isinstance(layer, LinearBase | ParallelLMHead):
            is_head = isinstance(layer, ParallelLMHead)
            if (extras := self.stored.claim_linear(prefix, self.packed_modules_mapping, is_head)) is not None:
                # vLLM reads that weight by passing ones through the layer, which a static scale may clip.
                if "input_scale" in extras and prefix.endswith("kv_b_proj"):
                    raise ValueError("In vLLM, latent attention needs activations='dynamic'.")
                return W8A8LinearMethod(self.rotate, extras, self.stored)
            return None if is_head else UnquantizedLinearMethod()
        return None

"""The vLLM plugin. vLLM imports it in every process, so `hf_w8a8` itself waits until one of its checkpoints loads."""

METHOD = "hf_w8a8"


def register() -> None:
    from vllm.model_executor.layers.quantization import register_quantization_config

    from hf_w8a8_vllm.config import W8A8VllmConfig

    register_quantization_config(METHOD)(W8A8VllmConfig)

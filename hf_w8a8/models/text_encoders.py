"""Text encoders, and decoders that serve as such. Their fused layers are inferred."""

from hf_w8a8.fusion.family import in_transformers
from hf_w8a8.graphs.text_encoder import GraphedTextEncoder

_MODELS = {
    "bert": "BertModel",
    "camembert": "CamembertModel",
    "clip": "CLIPTextModel",
    "distilbert": "DistilBertModel",
    "electra": "ElectraModel",
    "gemma3": "Gemma3TextModel",
    "llama": "LlamaModel",
    "mistral": "MistralModel",
    "modernbert": "ModernBertModel",
    "mpnet": "MPNetModel",
    "qwen2": "Qwen2Model",
    "qwen3": "Qwen3Model",
    "roberta": "RobertaModel",
    "siglip": "SiglipTextModel",
    "t5": "T5Stack",
    "xlm_roberta": "XLMRobertaModel",
}
GRAPHED = {in_transformers(package, name): GraphedTextEncoder for package, name in _MODELS.items()}

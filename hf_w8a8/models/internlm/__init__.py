"""InternLM, InternLM2 and XComposer2. Their own code no longer runs on transformers 5, so these classes stand in."""

from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForQuestionAnswering,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
)
from transformers.models.llama import modeling_llama

from hf_w8a8.decode.prompt import GraphedPrompt
from hf_w8a8.decode.tower import GraphedTower
from hf_w8a8.fusion.family import DecoderFamily
from hf_w8a8.models.internlm import internlm, internlm2, tasks, tokenizer, tower, xcomposer2, xcomposer2_4khd

_GENERATORS = (AutoModel, AutoModelForCausalLM)
# Each model, with the Auto classes that give it.
MODELS = {
    internlm.InternLMForCausalLM: _GENERATORS,
    internlm2.InternLM2ForCausalLM: _GENERATORS,
    xcomposer2.InternLMXComposer2ForCausalLM: _GENERATORS,
    xcomposer2_4khd.InternLMXComposer2HDForCausalLM: _GENERATORS,
    tasks.InternLMForSequenceClassification: (AutoModelForSequenceClassification,),
    tasks.InternLM2ForSequenceClassification: (AutoModelForSequenceClassification,),
    tasks.InternLM2ForTokenClassification: (AutoModelForTokenClassification,),
    tasks.InternLM2ForQuestionAnswering: (AutoModelForQuestionAnswering,),
}
TOKENIZERS = [tokenizer.InternLMTokenizer, tokenizer.InternLM2Tokenizer, tokenizer.InternLMXComposer2Tokenizer]
GRAPHED = {
    f"{tower.__name__}.ClipFeatures": GraphedTower,
    f"{xcomposer2.__name__}.InternLMXComposer2Model": GraphedPrompt,
}

# The first InternLM has Llama's own layer.
DECODERS = [
    DecoderFamily(
        f"{internlm2.__name__}.InternLM2DecoderLayer",
        "LlamaRMSNorm",
        borrows_from=(modeling_llama.__name__,),
        attention="attention",
        attention_norm="attention_norm",
        qkv=("attention.wqkv",),
        interleaved=True,
        out="attention.wo",
        mlp_norm="ffn_norm",
        up=("feed_forward.w1", "feed_forward.w3"),
        activation="feed_forward.act_fn",
        down="feed_forward.w2",
    )
]

"""InternLM, InternLM2 and XComposer2. Their own code no longer runs on transformers 5, so these classes stand in."""

from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForQuestionAnswering,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
)

from hf_w8a8.remote_code.internlm import internlm, internlm2, tasks, tokenizer, xcomposer2, xcomposer2_4khd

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

"""Quantize an encoder that is already in memory, and compare its sentence embeddings with the float ones."""

import torch
import torch.nn.functional as F
from transformers import AutoModel, AutoTokenizer

import hf_w8a8

NAME = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = ["The cat sleeps on the sofa.", "Interest rates rose again in March."]

model = AutoModel.from_pretrained(NAME, device_map="auto", use_kernels=False)
inputs = AutoTokenizer.from_pretrained(NAME)(SENTENCES, padding=True, return_tensors="pt").to(model.device)


@torch.no_grad()
def embed():
    return (model(**inputs).last_hidden_state * inputs.attention_mask[..., None]).sum(1)


before = embed()
hf_w8a8.quantize(model, hf_w8a8.W8A8Config(modules_to_not_convert=["pooler"]))
print(hf_w8a8.summary(model))
print(f"Lowest cosine to float: {F.cosine_similarity(embed(), before).min():.4f}")

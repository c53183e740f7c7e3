"""Semantic search in INT8 with sentence-transformers: embed, retrieve, and rerank."""

import argparse

from sentence_transformers import CrossEncoder, SentenceTransformer

from hf_w8a8 import W8A8Config

PASSAGES = [
    "Sourdough rises because wild yeast and bacteria ferment the flour.",
    "The Moon's gravity pulls on the oceans, which makes the tides.",
    "Waves grow when wind blows over open water for a long time.",
    "A solar eclipse happens when the Moon passes in front of the Sun.",
    "Tomatoes need six hours of sun a day and regular water.",
]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("query", nargs="?", default="Why does the sea rise and fall twice a day?")
parser.add_argument("--embedder", default="sentence-transformers/all-MiniLM-L6-v2")
parser.add_argument("--reranker", default="cross-encoder/ms-marco-MiniLM-L6-v2")
arguments = parser.parse_args()

embedder = SentenceTransformer(arguments.embedder, model_kwargs={"quantization_config": W8A8Config()})
reranker = CrossEncoder(arguments.reranker, model_kwargs={"quantization_config": W8A8Config()})

similarities = embedder.similarity(embedder.encode_query(arguments.query), embedder.encode_document(PASSAGES))[0]
found = [PASSAGES[index] for index in similarities.topk(3).indices]
for hit in reranker.rank(arguments.query, found, return_documents=True):
    print(f"{hit['score']:6.2f}  {hit['text']}")

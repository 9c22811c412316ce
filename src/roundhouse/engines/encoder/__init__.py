"""Embeddings, reranking and classification: one pass over each input."""

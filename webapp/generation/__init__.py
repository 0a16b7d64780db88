"""Synthetic datasets: a teacher model writes prompts and answers from a description, examples or a collection."""

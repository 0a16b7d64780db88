"""Answering live traffic: resolving a name to a model or a revision, shadow requests, and usage counts."""

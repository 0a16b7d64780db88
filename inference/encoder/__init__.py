"""Encoders, BERT-style and ELMo, which read a whole text at once and write none."""

"""The model under training: loading, adapters, attention over a token tree, sharding and micro-batching."""

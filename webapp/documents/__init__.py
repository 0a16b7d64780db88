"""Collections of documents: importing them, searching their passages, and adding those to a prompt."""

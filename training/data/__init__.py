"""Records as token sequences, and sequences packed into micro-batches."""

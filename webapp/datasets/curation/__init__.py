"""Making a version from other versions: filtering, editing, deduplicating, masking and mixing."""

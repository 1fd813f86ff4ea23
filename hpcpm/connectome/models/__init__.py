"""Final models apart from their subjects: shared, imported, and applied to a new sample."""

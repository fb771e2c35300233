"""Images in the engine: where they lie in a sequence, and their rows."""

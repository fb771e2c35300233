"""A model as a graph of a few typed ops, and the passes that rewrite it."""

"""Each API: its routes, its own request fields, and its responses and events."""

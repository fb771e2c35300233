"""An OpenAI-compatible HTTP server, and the chat page."""

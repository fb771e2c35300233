"""Chat templates, and the reasoning and tool calls in replies."""

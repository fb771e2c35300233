"""Between text and token ids: tokenizers, chat templates, streaming, reasoning and tool calls."""

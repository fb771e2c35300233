"""Reading tokenizers: tokenizer.json, SentencePiece, GGUF vocabularies and RWKV's World."""

"""GGUF files. Their quantization types are in `quant/ggml_blocks.py`."""

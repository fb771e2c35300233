"""GGUF files. Their quantization types are in `quant/gguf_types.py`."""

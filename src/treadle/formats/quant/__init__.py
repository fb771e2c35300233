"""Quantized tensors as each format stores them, decoded into the matrices of `treadle.weights`.

The tables are in `gguf_types.py` and `safetensors_formats.py`.
"""

"""Quantized layers as each format stores them: ggml, EXL2, EXL3, GPTQ, AWQ, FP8 and our own."""

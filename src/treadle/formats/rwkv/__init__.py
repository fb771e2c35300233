"""RWKV checkpoints: their translation from any source, and rwkv.cpp's file format."""

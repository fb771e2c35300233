"""RWKV checkpoints, and the files of rwkv.cpp."""

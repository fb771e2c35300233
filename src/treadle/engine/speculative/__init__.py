"""Speculative decoding: drafters propose tokens, and one step verifies several."""

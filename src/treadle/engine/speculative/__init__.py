"""Speculative decoding: drafters guess tokens, and one step verifies several."""

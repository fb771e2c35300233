"""Measuring a model: its size, its speed and the quality of its predictions."""

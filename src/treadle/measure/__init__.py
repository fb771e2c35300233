"""Measuring a model: its size and its speed."""

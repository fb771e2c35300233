"""Calibrating and converting models."""

"""Hugging Face folders: a config beside files of weights."""

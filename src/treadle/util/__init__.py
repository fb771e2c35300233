"""Plumbing that knows no model: checks of values, files, the machine and progress bars."""

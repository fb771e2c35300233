"""Scheduling, pages and sampling, for any model on any back end."""

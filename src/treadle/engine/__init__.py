"""The engine: continuous batching of requests over one back end. Start reading at `engine.py`."""

"""The paged KV cache and the recurrent states: who holds what, and prefix caching."""

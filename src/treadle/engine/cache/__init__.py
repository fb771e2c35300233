"""The paged KV cache and the slots of recurrent state: who holds what, and prefix caching."""

"""Child processes that compile and run the grammars, templates and patterns of requests and files.

Such work may never end, fill the memory or overflow the stack, and only a process can be stopped.
`fork_server` is the parent's side. The other modules run in the children, and import little so that
those start quickly.
"""

"""Tool calls: how each family spells them, reading them, and grammars that force them."""

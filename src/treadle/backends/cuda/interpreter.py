"""A repair for the interpreter of Triton 3.6, whose loops fail under NumPy 2.4 and later."""

from functools import cache
from typing import Any


@cache
def repair_loop_bounds() -> None:
    """It holds a scalar as an array of one number, which NumPy no longer takes for an `int`."""
    from triton.runtime import interpreter

    patch_tensor = interpreter._patch_lang_tensor

    def patch(tensor: Any, scope: Any) -> None:
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch

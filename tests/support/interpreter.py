"""Triton's interpreter in place of a GPU, less two chores that take most of its time."""

import os
from dataclasses import replace


def turn_on():
    os.environ["TRITON_INTERPRET"] = "1"  # read when kernels are defined
    from triton.runtime import interpreter

    # It works out every integer sum twice, for a check that only debug mode reports.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)

    # It sets the language up again for each call of a helper; once in a launch is enough.
    function, ready = interpreter.InterpretedFunction, set()
    run, call = function.run, function.__call__

    def launch(self, *arguments, **keywords):
        ready.clear()
        return run(self, *arguments, **keywords)

    def call_helper(self, *arguments, **keywords):
        if self.fn.__module__ in ready:
            return self.rewrite()(*arguments, **keywords)
        ready.add(self.fn.__module__)
        return call(self, *arguments, **keywords)

    function.run, function.__call__ = launch, call_helper

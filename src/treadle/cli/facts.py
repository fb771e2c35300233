"""Printing named values for people to read."""

from typing import Any


def print_facts(facts: dict[str, Any]) -> None:
    rows = dict(_spelled(name, value) for name, value in facts.items())
    width = max(map(len, rows))
    for label, text in rows.items():
        print(f"{label:{width}}  {text}", flush=True)


def _spelled(name: str, value: Any) -> tuple[str, str]:
    label = name.replace("_", " ").replace("gb per second", "GB/s")
    if "bytes" in label:
        from rich.filesize import decimal

        return label.replace("bytes", "memory"), decimal(value)
    if isinstance(value, bool):
        return label, "yes" if value else "no"
    return label, format(value, {float: ".2f", int: ","}.get(type(value), ""))

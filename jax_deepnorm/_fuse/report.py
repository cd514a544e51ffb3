"""What became of each norm of a program."""

import collections
import dataclasses
import os
import re
from typing import Self

from jax_deepnorm import _backends

UNFUSED = "unfused() is in force"
DIFFERENTIATED = "it is already differentiated. Fuse first: grad(fuse(f))"


@dataclasses.dataclass(frozen=True)
class Entry:
    source: str  # The file, the line and the function.
    kind: str  # Such as "RMS norm". It is "norm" for a formula that has no name.
    x: str  # Its dtype and shape.
    reason: str = ""  # Why it was left alone.
    name: str = ""  # Its name scope.
    parts: tuple[str, ...] = ()  # Any of "sum", "bias" and "dropout".
    own_mask: str = ""  # Why the dropout before it was not taken in.
    implementation: str | None = None
    was_ours: bool = False

    @property
    def fused(self) -> bool:
        return not self.reason

    def left_alone(self, reason: str) -> Self:
        if self.was_ours or self.reason:
            return self
        return dataclasses.replace(self, reason=reason, parts=(), own_mask="")


class Report(tuple[Entry, ...]):
    """An entry for each norm, in the program's order. One in a loop's body counts once."""

    def __repr__(self) -> str:
        if not self:
            return "No layer norm or RMS norm was found."
        groups = collections.defaultdict(list)
        for entry in self:
            groups[dataclasses.replace(entry, name=re.sub(r"\d+", "*", entry.name))].append(entry)
        rows = [["Count", "Name", "Norm", "Input", "Source", "Backend", "Result"]]
        for entry, members in groups.items():
            name, source = _pattern([each.name for each in members]), os.path.basename(entry.source)
            backend = _backends.here(entry.implementation).name if entry.fused else ""
            rows.append(
                [str(len(members)), name, entry.kind, entry.x, source, backend, _result(entry)]
            )
        columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
        padded = ([cell.ljust(max(map(len, column))) for cell in column] for column in columns)
        lines = ("  ".join(row).rstrip() for row in zip(*padded, strict=True))
        fused = sum(entry.fused for entry in self)
        return "\n".join([f"Norms fused: {fused} of {len(self)}", *lines])


def _pattern(names: list[str]) -> str:
    """The names differ only in their numbers. It has a * for each number that does differ."""
    pieces = zip(*(re.split(r"(\d+)", name) for name in names), strict=False)
    return "".join(each[0] if len(set(each)) == 1 else "*" for each in pieces)


def _result(entry: Entry) -> str:
    if entry.reason:
        return f"left alone: {entry.reason}"
    result = "already ours" if entry.was_ours else "fused"
    if entry.parts:
        result += f", with {' + '.join(entry.parts)}"
    return f"{result}. A dropout keeps its own mask: {entry.own_mask}" if entry.own_mask else result

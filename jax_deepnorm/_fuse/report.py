"""What became of each norm of a program."""

import collections
import dataclasses
import os
from typing import Self

UNFUSED = "unfused() is in force"
DIFFERENTIATED = "it is already differentiated. Fuse first: grad(fuse(f))"


@dataclasses.dataclass(frozen=True)
class Entry:
    source: str  # The file, the line and the function.
    kind: str  # "layer norm", "RMS norm", or "norm" for a formula that is neither.
    x: str  # Its dtype and shape.
    reason: str = ""  # Why it was left alone.
    was_ours: bool = False

    @property
    def fused(self) -> bool:
        return not self.reason

    def left_alone(self, reason: str) -> Self:
        return self if self.was_ours or self.reason else dataclasses.replace(self, reason=reason)


class Report(tuple[Entry, ...]):
    """An entry for each norm, in the program's order. One in a loop's body counts once."""

    def __repr__(self) -> str:
        if not self:
            return "No layer norm or RMS norm was found."
        rows = [("Count", "Norm", "Input", "Source", "Result")]
        for entry, count in collections.Counter(self).items():
            result = "already ours" if entry.was_ours else "fused"
            if entry.reason:
                result = f"left alone: {entry.reason}"
            rows.append((str(count), entry.kind, entry.x, os.path.basename(entry.source), result))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
        fused = sum(entry.fused for entry in self)
        return "\n".join([f"Norms fused: {fused} of {len(self)}", *lines])

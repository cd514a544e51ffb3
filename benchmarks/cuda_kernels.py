"""Checks that the CUDA kernels are shaped for their cards, without one: make cuda-kernels

The tables are read from `ptxas -v`, the SASS and the kernels' own geometry. It exits with the rules
that are broken, if any.
"""

import argparse
import concurrent.futures
import itertools
import re
import sys
from collections.abc import Iterator, Mapping, Sequence

from benchmarks import printing, sass
from benchmarks.cuda_load import CALLS, CARDS, PACK, PACKS, WARP, Call, Card, Load, blocks, load

PARTS = ("forward", "backward")
WIDTHS = (128, 256, 512, 768, 1024, 1536, 2048, 3072, 4096, 5120, 6144, 8192, 12288, 16384)
HELD_WIDTH, FEW_ROWS = 8192, 2048
EVERY_WIDTH = range(WIDTHS[0], HELD_WIDTH + 1, PACK)
LATENCY = 800  # Nanoseconds, for a load from a card's memory while that is busy.
# A B200 cannot issue enough instructions for these at every width: see docs/internals/cuda.md.
EXCUSED = {("B200", "bfloat16"), ("B200", "bfloat16, no branch")}
ACTIVATION_LOAD = r"(LDG\.E\.EF|LDGSTS)"  # Marked "evict first", or copied to shared memory.
WIDE_ACTIVATION_LOAD = ACTIVATION_LOAD + r".*\.128"

Loads = Mapping[tuple[Call, str, int], Load]  # By call, part and width.


def kernel_faults(kernel: sass.Kernel) -> Iterator[str]:
    if kernel.local_bytes or kernel.count_of("LDL|STL"):
        yield "uses local memory"
    if kernel.count_of(r"ATOM|RED\b|REDG"):
        yield "uses atomics, so its sums are not deterministic"
    if kernel.count_of("DADD|DMUL|DFMA"):
        yield "uses float64, which most cards are slow at"
    if kernel.barriers > 1:
        yield f"reserves {kernel.barriers} barriers, so fewer blocks fit on a multiprocessor"
    if len(kernel.dtypes) == 3:
        x, gx, y = (PACKS * (2 if dtype == "float32" else 1) for dtype in kernel.dtypes)
        # The backward has n's source, gx and dy; and for some options, dh, and x and gx again.
        sources = x + y * (x != y)
        backward = sources + 2 * x + 2 * gx + y, x + gx
        loads, stores = (x + gx, x + y) if kernel.name == "ForwardRows" else backward
        loads *= 2 if kernel.count_of("LDGSTS") else 1  # Before the loop, and in it.
        if not kernel.count_of(ACTIVATION_LOAD) == kernel.count_of(WIDE_ACTIVATION_LOAD) == loads:
            yield f"does not load its activations in {loads} accesses of 16 bytes"
        if kernel.count_of(r"STG.*\.128") != stores:
            yield f"does not store its activations in {stores} accesses of 16 bytes"
        if not kernel.count_of("SHFL"):
            yield "does not sum by shuffles"


def path_faults(kernel: sass.Kernel, call: Call) -> Iterator[str]:
    """A path that left out needed work would make the count of instructions too low."""
    part = "forward" if kernel.name == "ForwardRows" else "backward"
    path = kernel.path(call.absent(prefetches=False))
    count = lambda pattern: sum(bool(re.match(pattern, each.opcode)) for each in path)  # noqa: E731
    arithmetic = {"forward": 7, "backward": 10}[part] + call.has_branch
    if count("FADD|FMUL|FFMA") < arithmetic * PACKS * PACK:
        yield f"has too little arithmetic on its path for {call.name}"
    loads, stores = (each * PACKS * PACK // 16 for each in call.moved(part))
    if count(WIDE_ACTIVATION_LOAD) < loads or count(r"STG.*\.128") < stores:
        yield f"has too few accesses on its path for {call.name}"
    if kernel.name == "BackwardHeld" and count(r"LDG\.E.*\.128\.CONSTANT"):
        yield f"loads a parameter again for each row of {call.name}"


def geometry_faults(card: Card, call: Call, width: int) -> Iterator[str]:
    for part in PARTS:
        shape = blocks(card, call, part, width, FEW_ROWS, sums=3)  # With a bias.
        if width < 0.9 * shape.team * shape.packs * PACK:
            yield f"{part} uses less than 90% of its lanes"
        if shape.tiles > 1 and (width <= HELD_WIDTH or card.name == "H100"):
            yield f"{part} is read twice"
        if width <= 1024 and shape.team > WARP:
            yield f"{part} needs barriers"
        # Tiles come in sets, which need not divide a card.
        if width >= 768 and shape.tiles == 1 and shape.count < card.multiprocessors:
            yield f"{part} leaves multiprocessors idle at {FEW_ROWS} rows"


def faults(card: Card, kernels: Sequence[sass.Kernel], loads: Loads) -> Iterator[str]:
    fixed = [kernel for kernel in kernels if len(kernel.dtypes) == 3]
    if len(fixed) != 27:
        yield "there is not a forward and two backwards for each of nine mixes of dtypes"
    for kernel in kernels:
        paths = (path_faults(kernel, call) for call in CALLS if call.dtypes == kernel.dtypes)
        for fault in itertools.chain(kernel_faults(kernel), *paths):
            yield f"{kernel.name} {kernel.dtypes} {fault}"
    for call, width in itertools.product(CALLS, WIDTHS):
        yield from (f"{call.name} at {width}: {f}" for f in geometry_faults(card, call, width))
    for (call, part, width), found in loads.items():
        if width in WIDTHS and width <= HELD_WIDTH and (card.name, call.name) not in EXCUSED:
            if found.cover < 1:
                yield f"{call.name} at {width}: {part} has too few bytes in flight"
            if found.issue > 1:
                yield f"{call.name} at {width}: {part} has more instructions than can be issued"


def kernel_table(kernels: Sequence[sass.Kernel]) -> str:
    header = ["Kernel", "x, gx, y", "Registers", "Spilled bytes", "Barriers", "Instructions"]
    rows = [
        [
            f"`{kernel.name}`",
            ", ".join(kernel.dtypes if len(set(kernel.dtypes)) > 1 else kernel.dtypes[:1]),
            *(kernel.registers, kernel.local_bytes, kernel.barriers, len(kernel.code)),
        ]
        for kernel in kernels
    ]
    return printing.table(header, rows)


def instruction_table(card: Card, kernels: Sequence[sass.Kernel]) -> str:
    def cell(call: Call, part: str, name: str) -> str:
        kernel = next(each for each in kernels if (each.name, each.dtypes) == (name, call.dtypes))
        count = len(kernel.path(call.absent(prefetches=False))) / (PACKS * PACK)
        return f"{count:.0f} of {sum(call.moved(part)) * card.issue_per_byte:.0f}"

    rows = [
        [call.name, cell(call, "forward", "ForwardRows"), cell(call, "backward", "BackwardHeld")]
        for call in CALLS
    ]
    return printing.table(["Instructions for an element", *map(str.title, PARTS)], rows)


def load_table(loads: Loads, part: str) -> str:
    def cell(found: Load) -> str:
        text = f"{found.warps}, {found.asked / 1024:.0f}, {found.cover:.1f}x, {found.issue:.0%}"
        return text + ", read twice" * (found.reads > 1)

    rows = [[width, *(cell(loads[call, part, width]) for call in CALLS)] for width in WIDTHS]
    return printing.table([f"{part.title()} at width", *(call.name for call in CALLS)], rows)


def summary_row(card: Card, loads: Loads, latency: float) -> list[object]:
    def least(dtype: str, part: str) -> str:
        calls = [call for call in CALLS if call.dtypes[0] == dtype]
        covers = {w: min(loads[call, part, w].cover for call in calls) for w in EVERY_WIDTH}
        common = min(cover for width, cover in covers.items() if width in WIDTHS)
        return f"{common:.2f}x ({min(covers.values()):.2f}x)"

    cells = (least(dtype, part) for dtype in ("float32", "bfloat16") for part in PARTS)
    return [card.name, f"{card.in_flight(latency) / 1024:.0f} KiB", *cells]


def main() -> str | None:
    parser, names = argparse.ArgumentParser(description=__doc__), [card.name for card in CARDS]
    parser.add_argument("--cards", nargs="+", choices=names, default=names)
    parser.add_argument("--latency", type=float, default=LATENCY, help="in nanoseconds")
    arguments = parser.parse_args()
    cards = [card for card in CARDS if card.name in arguments.cards]
    with concurrent.futures.ThreadPoolExecutor() as pool:
        wanted = itertools.product(PARTS, {card.architecture for card in cards})
        compiled = {each: pool.submit(sass.kernels, *each) for each in wanted}

    print("nvcc", re.findall(r", V(\S+)", sass.run("nvcc", "--version"))[0])
    print(
        "A load's cell gives, for one multiprocessor: its warps; the KiB that they ask for at most;"
    )
    print(
        "their average over what the peak bandwidth takes; and the cycles that go to instructions."
    )
    summary, broken = [], []
    for card in cards:
        kernels = [each for part in PARTS for each in compiled[part, card.architecture].result()]
        loads = {
            key: load(card, kernels, *key, arguments.latency)
            for key in itertools.product(CALLS, PARTS, {*WIDTHS, *EVERY_WIDTH})
        }
        tables = kernel_table(kernels), instruction_table(card, kernels)
        title = f"\n## {card.name}, with {card.architecture}"
        print(title, *tables, *(load_table(loads, part) for part in PARTS), sep="\n\n")
        summary.append(summary_row(card, loads, arguments.latency))
        broken += [f"{card.name}: {fault}" for fault in faults(card, kernels, loads)]
    header = ["Card", "A multiprocessor needs", "It has: float32 x, forward", "Backward"]
    header += ["bfloat16 x, forward", "Backward"]
    print(
        f"\n## The least up to width {HELD_WIDTH}: at those above (and at any multiple of {PACK})"
    )
    print(f"\n{printing.table(header, summary)}")
    return "\n".join(broken) or None


if __name__ == "__main__":
    sys.exit(main())

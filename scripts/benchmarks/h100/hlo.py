"""Count the kernels, the waits for the host and the written bytes of a GPU program, from its optimised HLO.

The host waits for the device at every test of a `while` and at every `conditional`. It does not wait in a
loop whose length XLA knows. A *site* is the `path:line` of the Python call that made a loop or a branch.
Loops that the driver makes on one line also bear the name of their step.
"""

import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

Lengths = Mapping[str, Sequence[float]]
"""By site, the mean runs per visit of a loop's body, or of each side of a branch."""

_NO_KERNEL = {
    *("parameter", "constant", "tuple", "get-tuple-element", "bitcast"),
    *("opt-barrier", "after-all", "add-dependency", "copy-done", "async-done"),
}
_HEAD = re.compile(r"(ENTRY )?%(\S+) .*\{")
_INSTRUCTION = re.compile(r"\s+(ROOT )?%(\S+) = (\(.*?\)|\S+) ([a-z-]+)\(([^)]*)\)(.*)")
_NAME = re.compile(r"%([\w.-]+)")


class Counts(NamedTuple):
    kernels: float = 0
    waits: float = 0
    written: float = 0

    def plus(self, other: "Counts", times: float = 1) -> "Counts":
        return Counts(*(a + times * b for a, b in zip(self, other, strict=True)))


class Instruction(NamedTuple):
    shape: str
    opcode: str
    operands: list[str]
    attributes: str

    def link(self, name: str) -> list[str]:
        """The computations that an attribute names."""
        found = re.search(rf", {name}=(\{{.*?\}}|\S+)", self.attributes)
        return _NAME.findall(found[1]) if found else []

    @property
    def trip_count(self) -> int | None:
        found = re.search(r'"known_trip_count":\{"n":"(\d+)"', self.attributes)
        return int(found[1]) if found else None

    @property
    def branches(self) -> list[str]:
        """In JAX's order, where false comes first."""
        return self.link("branch_computations") or self.link("false_computation") + self.link(
            "true_computation"
        )


def size_in_bytes(shape: str) -> float:
    """The size of an array such as `f32[2,3]{1,0}`, or of a tuple of them."""
    arrays = re.findall(r"\b(?:pred|[a-z]+?(\d+)\w*)\[([\d,]*)\]", shape)
    return sum(
        int(bits or 8) / 8 * math.prod(map(int, filter(None, sizes.split(",")))) for bits, sizes in arrays
    )


class Module:
    """A program whose work is one outer `while`. What it does once, before and after that, is not counted."""

    def __init__(self, text: str):
        self._computations: dict[str, dict[str, Instruction]] = {}
        self._roots: dict[str, str] = {}
        self._tables: dict[str, dict[str, str]] = {}
        name = ""
        for line in text.splitlines():
            if head := _HEAD.fullmatch(line):
                name = "ENTRY" if head[1] else head[2]
                self._computations[name] = {}
            elif found := _INSTRUCTION.match(line):
                root, result, shape, opcode, operands, attributes = found.groups()
                self._computations[name][result] = Instruction(
                    shape, opcode, _NAME.findall(operands), attributes
                )
                if root:
                    self._roots[name] = result
            elif line.isalpha():
                name = line
                self._tables[name] = {}
            elif line[:1].isdigit():
                number, entry = line.split(" ", 1)
                self._tables[name][number] = entry.strip('"')

    @property
    def outer_loop(self) -> Instruction:
        loops = [x for x in self._computations["ENTRY"].values() if x.opcode == "while"]
        if not loops:
            raise ValueError("The program has no loop.")
        return max(loops, key=lambda loop: len(self._within(loop)))

    def inner_sites(self) -> set[str]:
        """The sites of the loops and branches, within the outer loop, that depend on the data."""
        return {
            self.site(x)
            for x in self._within(self.outer_loop)
            if x.opcode == "conditional" or (x.opcode == "while" and x.trip_count is None)
        }

    def site(self, instruction: Instruction) -> str:
        if not (where := self._location(instruction)):
            return "unknown"
        scope = "".join(re.findall(r'turns_of(_\w+)\)*/while"', instruction.attributes))
        return f"{self._tables['FileNames'][where['file_name_id']]}:{where['line']}{scope}"

    def per_turn(self, lengths: Lengths, *, without: str | None = None) -> Counts:
        """Count one turn of the outer loop, leaving out the loops that a function named `without` made."""

        def count(name: str) -> Counts:
            total = Counts()
            for x in self._computations[name].values():
                total = total.plus(run(name, x))
            return total

        def measured(x: Instruction) -> Sequence[float]:
            if (site := self.site(x)) not in lengths:
                raise ValueError(f"The {x.opcode} at {site} depends on the data, and was not measured.")
            return lengths[site]

        def test(loop: Instruction) -> Counts:
            known = loop.trip_count is not None
            return Counts() if known else count(*loop.link("condition")).plus(Counts(waits=1))

        def run(within: str, x: Instruction) -> Counts:
            if x.opcode == "while":
                if without is not None and self._function(x) == without:
                    return Counts()
                turns = measured(x)[0] if x.trip_count is None else x.trip_count
                return test(x).plus(count(*x.link("body")).plus(test(x)), turns) if turns else test(x)
            if x.opcode == "conditional":
                total = Counts(waits=1)
                for branch, share in zip(x.branches, measured(x), strict=True):
                    total = total.plus(count(branch), share) if share else total
                return total
            if x.opcode == "call":
                return count(*x.link("to_apply"))
            return Counts() if x.opcode in _NO_KERNEL else Counts(kernels=1, written=self._written(within, x))

        outer = self.outer_loop
        return count(*outer.link("body")).plus(test(outer))

    def _within(self, outer: Instruction) -> list[Instruction]:
        names = outer.link("body") + outer.link("condition") + outer.branches
        names += outer.link("to_apply") if outer.opcode == "call" else []
        return [y for name in names for x in self._computations[name].values() for y in (x, *self._within(x))]

    def _location(self, instruction: Instruction) -> dict[str, str]:
        if not (frame := re.search(r"stack_frame_id=(\d+)", instruction.attributes)):
            return {}
        location = dict(re.findall(r"(\w+)=(\d+)", self._tables["StackFrames"][frame[1]]))["file_location_id"]
        return dict(re.findall(r"(\w+)=(\d+)", self._tables["FileLocations"][location]))

    def _function(self, instruction: Instruction) -> str | None:
        where = self._location(instruction)
        return self._tables["FunctionNames"][where["function_name_id"]].split(".")[-1] if where else None

    def _written(self, within: str, x: Instruction) -> float:
        """An update in place writes only its new values, and a library call's workspace is not a result."""
        operands = [self._computations[within][name] for name in x.operands]
        if x.opcode in ("fusion", "async-start"):
            (inner,) = x.link("calls")
            return self._written(inner, self._computations[inner][self._roots[inner]])
        if x.opcode in ("tuple", "bitcast"):
            return sum(self._written(within, operand) for operand in operands)
        if x.opcode == "dynamic-update-slice":
            return size_in_bytes(operands[1].shape)
        if x.opcode == "scatter":
            return sum(size_in_bytes(update.shape) for update in operands[len(operands) // 2 + 1 :])
        if x.opcode == "copy-start":
            return size_in_bytes(operands[0].shape)
        if x.opcode == "custom-call":
            return size_in_bytes(re.sub(r", [su]8\[\d+\]\S*\)$", ")", x.shape))
        return size_in_bytes(x.shape)

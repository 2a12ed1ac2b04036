"""Reads PTX, and runs it with one NumPy lane for each thread. Registers hold raw bits."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from .instructions import COLLECTIVE, INSTRUCTIONS
from .memory import LOCAL, Fault, Private

_FUNCTION = re.compile(
    r"\.(entry|func)\s*(?:\(([^)]*)\))?\s*(\w+)\s*\(([^)]*)\)([^{;]*)\{(.*?)\n\}\n(?=\s*(?:\.\w|\Z))",
    re.S,
)
_TABLE = re.compile(r"\.(?:global|const) \.align \d+ \.b8 ([\w$]+)\[(\d+)\] = \{([^}]*)\}")
_STATEMENT = re.compile(r"(?:@(!?)(\S+)\s+)?([a-z][\w.:]*)\s*(.*)", re.S)
_OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|\([^)]*\)|[^,\s]+")
_GARBAGE = 0xDEADBEEF7FC0FFEE  # in a register that was never written
MOST_LANES = 1 << 15


@dataclass
class Instruction:
    function: str
    text: str
    name: str
    words: list  # what follows the name: "global", "v4", "f32"
    operands: list  # texts, and lists of texts for vectors
    guard: str | None
    negated: bool


def _parameters(text):
    """Each name, and its size in bytes."""
    return {
        name: int(bits) // 8 * int(count or 1)
        for bits, name, count in re.findall(
            r"\.[busf](\d+)\s+(?:\.\w+\s+(?:\d+\s+)?)*(\w+)(?:\[(\d+)\])?", text or ""
        )
    }


class Module:
    def __init__(self, ptx, memory):
        ptx = re.sub(r"//.*|^\s*\.(loc|file)\s.*", "", ptx.partition(".section")[0], flags=re.M)
        self.code, self.labels, self.signatures, self.symbols = [], {}, {}, {"global_smem": 0}
        self.local_bytes = 0
        for name, size, values in _TABLE.findall(ptx):
            self.symbols[name] = address = memory.constant(int(size))
            given = [int(value) for value in values.split(",")]
            memory.view(address, int(size))[:] = given + [0] * (int(size) - len(given))
        for name, size in re.findall(r"(__local_depot\d+)\[(\d+)\]", ptx):
            self.symbols[name] = LOCAL + self.local_bytes
            self.local_bytes += -(-int(size) // 16) * 16
        for kind, result, name, parameters, directives, body in _FUNCTION.findall(ptx):
            self.labels[name] = len(self.code)
            self.signatures[name] = list(_parameters(result)), _parameters(parameters)
            if kind == "entry":
                self.entry, self.threads = name, int(re.search(r"reqntid (\d+)", directives)[1])
            for statement in body.split(";"):
                self._add(name, statement)

    def _add(self, function, statement):
        statement = statement.lstrip("{} \t\n")
        while label := re.match(r"([\w$]+):(?!:)[{}\s]*", statement):
            self.labels[label[1]], statement = len(self.code), statement[label.end() :]
        if not statement or statement[0] == ".":
            return
        negated, guard, opcode, rest = _STATEMENT.fullmatch(statement).groups()
        name, *words = opcode.split(".")
        if name not in INSTRUCTIONS and name not in ("bra", "call", "ret"):
            raise NotImplementedError(f"the simulated GPU has no instruction {opcode}")
        operands = [
            re.findall(r"[^,\s]+", text[1:-1]) if text[0] in "{(" else text
            for text in _OPERAND.findall(rest)
        ]
        self.code.append(
            Instruction(function, statement, name, words, operands, guard, bool(negated))
        )

    def launch(self, memory, grid, shared_bytes, arguments):
        step, programs = max(MOST_LANES // self.threads, 1), math.prod(grid)
        with np.errstate(all="ignore"):
            for first in range(0, programs, step):
                blocks = np.arange(first, min(first + step, programs))
                Machine(self, memory, blocks, grid, shared_bytes, arguments).run()


class Machine:
    """Some whole programs of one launch. `active` says which lanes the current instruction is for."""

    def __init__(self, module, memory, blocks, grid, shared_bytes, arguments):
        places = np.unravel_index(np.repeat(blocks, module.threads), grid, order="F")
        self.module, self.lanes = module, len(blocks) * module.threads
        self.lane = np.arange(self.lanes)
        self.memory = memory
        self.shared = Private(self.lane // module.threads, shared_bytes, 0)
        self.local = Private(self.lane, module.local_bytes, LOCAL)
        self.special = {
            "%tid.x": self.lane % module.threads,
            "%laneid": self.lane % 32,
            **{f"%ctaid.{axis}": place for axis, place in zip("xyz", places)},
            "%ntid.x": module.threads,
            **{f"%nctaid.{axis}": size for axis, size in zip("xyz", grid)},
            **module.symbols,
            # A parameter's address, which code takes to choose among them.
            **{name: 8 * n for n, name in enumerate(module.signatures[module.entry][1])},
        }
        self.arguments = np.array(arguments, np.uint64)
        self.registers = defaultdict(dict)  # for each function; a parameter's key has its offset
        self.frame = self.registers[module.entry]
        self.active = self.everyone = np.ones(self.lanes, bool)
        for name, value in zip(module.signatures[module.entry][1], arguments):
            self.write(f"[{name}]", np.uint64(value))

    def read(self, operand):
        """As 64 bits. A literal is not yet cut to the width of its use."""
        if operand in self.frame:
            return self.frame[operand]
        if operand[0] == "!":
            return (self.read(operand[1:]) & 1) ^ 1
        if operand in self.special:
            value = self.special[operand]
        elif operand[:2] in ("0f", "0F", "0d", "0D"):
            value = int(operand[2:], 16)
        elif operand[0] in "-0123456789":
            value = int(operand.rstrip("U"), 0) % 2**64
        elif re.fullmatch(r"%[a-z]+\d+|[a-z_]\w*", operand):
            value = _GARBAGE
        else:
            raise NotImplementedError(f"the simulated GPU has no operand {operand}")
        return np.broadcast_to(np.asarray(value).astype(np.uint64), self.lanes)

    def write(self, register, bits):
        bits = np.broadcast_to(bits.astype(np.uint64), self.lanes)
        if self.active is not self.everyone:
            bits = np.where(self.active, bits, self.frame.get(register, np.uint64(_GARBAGE)))
        self.frame[register] = bits

    def address(self, operand):
        base, _, offset = operand[1:-1].replace(" ", "").partition("+")
        return self.read(base).view(np.int64) + int(offset or "0", 0)

    def run(self):
        """The lanes that are furthest behind go first, unless they wait at a barrier for others."""
        waiting, self.alive = {self.module.labels[self.module.entry]: self.everyone}, self.everyone
        while waiting:
            for place in sorted(waiting):
                ready = self._ready(self.module.code[place], waiting[place])
                if ready is waiting[place] or ready.any():
                    break
            else:
                raise Fault("threads wait at different barriers")
            rest = waiting.pop(place)
            if ready is not rest and (rest := rest & ~ready).any():
                waiting[place] = rest
            for target, lanes in self._step(place, ready):
                if target in waiting:
                    lanes = lanes | waiting[target]
                if lanes is self.everyone or lanes.all():
                    waiting[target] = self.everyone
                elif lanes.any():
                    waiting[target] = lanes

    def _ready(self, instruction, lanes):
        if lanes is self.everyone or instruction.name not in COLLECTIVE:
            return lanes
        whole_program = instruction.name in ("bar", "barrier") and "warp" not in instruction.words
        size = self.module.threads if whole_program else 32
        return lanes & np.repeat((lanes | ~self.alive).reshape(-1, size).all(1), size)

    def _step(self, place, lanes):
        """Where these lanes go next."""
        now = self.module.code[place]
        self.frame, self.active = self.registers[now.function], lanes
        if now.guard:
            self.active = lanes & ((self.read(now.guard) & 1) != now.negated)
        if now.name in INSTRUCTIONS:
            try:
                if self.active is self.everyone or self.active.any():
                    INSTRUCTIONS[now.name](self, now)
            except Exception as error:
                error.add_note(f"in {self.module.entry}, at: {now.text}")
                raise
            return [(place + 1, lanes)]
        skipped = [(place + 1, lanes & ~self.active)]
        if now.name == "bra":
            return [(self.module.labels[now.operands[0]], self.active), *skipped]
        if now.name == "call":
            _, callee, given = now.operands
            self._hand_over(now.function, given, callee, self.module.signatures[callee][1])
            self.write("caller", np.uint64(place))
            return [(self.module.labels[callee], self.active), *skipped]
        if now.function == self.module.entry:
            self.alive = self.alive & ~self.active
            return skipped
        returning, callers = self.active, self.read("caller")
        for caller in np.unique(callers[returning]).tolist():
            call, self.active = self.module.code[caller], returning & (callers == caller)
            results = self.module.signatures[now.function][0]
            self._hand_over(now.function, results, call.function, call.operands[0])
            skipped.append((caller + 1, self.active))
        return skipped

    def _hand_over(self, giver, names, taker, new_names):
        self.frame = self.registers[taker]
        for name, new in zip(names, new_names):
            for key, bits in list(self.registers[giver].items()):
                if key.startswith((f"[{name}]", f"[{name}+")):
                    self.write(key.replace(name, new), bits)

"""Runs C kernels that were planned and built for another processor, in an emulator.

`pytest --emulate neon` needs Debian's qemu-user and gcc-aarch64-linux-gnu. QEMU has no AVX-512, so
`--emulate avx512` needs bochs, bochsbios, vgabios and bochs-term. Both check values, and nothing of speed.
`EMULATED_CC` names another compiler, such as `clang --target=aarch64-linux-gnu`.
Bochs 2.7 rounds ties to float16 away from zero, so the test of exact conversions fails there.
"""

import ctypes
import os
import struct
import subprocess
import tempfile
from dataclasses import replace
from pathlib import Path

from tcompile.codegen import backends
from tcompile.codegen.targets import TARGETS
from tcompile.ir.sym import concrete
from tcompile.machine.processor import Processor
from tcompile.runtime.cpu import toolchain
from tcompile.runtime.cpu.toolchain import CFunction
from tcompile.runtime.plan import scalars_for

HERE = Path(__file__).parent
SECTOR, CYLINDER, LINKED_AT = 512, 16 * 63 * 512, 0x400000
BOCHSRC = """
cpu: model=corei7_skylake_x, reset_on_triple_fault=0, ips=1000000
megs: 512
ata0-master: type=disk, path=disk, mode=flat
boot: disk
romimage: file=$BXSHARE/BIOS-bochs-latest, options=fastboot
display_library: term
sound: driver=dummy
speaker: enabled=0
log: log
"""


def command(*words, **options):
    done = subprocess.run(words, capture_output=True, timeout=300, **options)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout


def padded(data, multiple):
    return data + bytes(-len(data) % multiple)


def first_section(program):
    """Its address, at which a flat copy of the program begins."""
    rows = map(str.split, command("objdump", "-h", program).decode().splitlines())
    return next(int(row[3], 16) for row in rows if row[:1] == ["0"])


class Neon:
    processor = Processor(16, 32, 1 << 20, 32 << 20)
    compiler = os.environ.get("EMULATED_CC", "aarch64-linux-gnu-gcc").split()
    linker = ("aarch64-linux-gnu-gcc",)

    def run(self, folder, symbols, job):
        return command("qemu-aarch64", folder / "program", input=job)


class Avx512:
    processor = Processor(64, 32, 2 << 20, 32 << 20)
    compiler = *os.environ.get("EMULATED_CC", "gcc").split(), "-march=skylake-avx512"
    linker = "gcc", "-DBARE"

    def run(self, folder, symbols, job):
        link = "-nostdlib", "-static", "-Wl,-Ttext=0x7c00,--oformat=binary,--build-id=none"
        command("gcc", *link, HERE / "boot.s", "-o", "boot", cwd=folder)
        command("objcopy", "-O", "binary", "program", "flat", cwd=folder)
        program = (
            bytes(first_section(folder / "program") - LINKED_AT) + (folder / "flat").read_bytes()
        )
        program = program.ljust(symbols["_end"] - LINKED_AT, b"\0")
        rest = padded(program, SECTOR) + job
        boot = bytearray((folder / "boot").read_bytes())
        struct.pack_into("II", boot, 502, 1 + len(rest) // SECTOR, symbols["main"])
        (folder / "disk").write_bytes(padded(boot + rest, CYLINDER))
        (folder / "bochsrc").write_text(BOCHSRC)
        (folder / "commands").write_text("continue\nquit\n")  # for its debugger
        subprocess.run(
            ["bochs", "-q", "-f", "bochsrc", "-rc", "commands"],
            cwd=folder,
            env=os.environ | {"TERM": "vt100"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=300,
        )
        log = (folder / "log").read_text()
        assert "shutdown requested" in log, log[-2500:-1200]
        return (folder / "disk").read_bytes()[: len(job)]


MACHINES = {"neon": Neon(), "avx512": Avx512()}
_objects = tempfile.TemporaryDirectory(prefix="tcompile-emulated-")


def built(machine, function):
    path = Path(_objects.name, f"{function.symbol}.o")
    if not path.exists():
        flags = [flag for flag in toolchain._FLAGS.split() if flag != "-shared"]
        flags += [*function.flags, f"-DKERNEL={function.symbol}", f"-I{toolchain._INCLUDE}"]
        source = function.source.encode()
        command(*machine.compiler, *flags, "-c", "-xc", "-", "-o", path, input=source)
    return path


class EmulatedExecutor:
    """Each run copies the launches' memory into the emulator, and back."""

    backend = "c"

    def __init__(self, machine, launches, sizes):
        self.machine, self.launches, self.sizes = machine, launches, sizes
        functions = {
            x for each in launches for x in (each.code, *each.scalars) if type(x) is CFunction
        }
        objects = [built(machine, function) for function in functions]
        self.folder = Path(tempfile.mkdtemp(dir=_objects.name))
        program = self.folder / "program"
        command(*machine.linker, "-static", "-w", HERE / "guest.c", *objects, "-lm", "-o", program)
        listed = map(str.split, command("nm", "--defined-only", program).decode().splitlines())
        self.symbols = {name: int(address, 16) for address, _, name in listed}

    def prepare(self, symbols):
        return scalars_for(self.launches, symbols), concrete(self.sizes, symbols)

    def number(self, x):
        if type(x) is CFunction:
            return struct.pack("q", self.symbols[x.symbol])
        return struct.pack("d" if isinstance(x, float) else "q", x)

    def run(self, prepared, pointers, begin, end):
        launches, scalars, sizes = self.launches[begin:end], prepared[0][begin:end], prepared[1]
        slots = sorted({slot for x in launches for slot, _ in x.buffers}, key=pointers.__getitem__)
        words = 4 + sum(3 + len(launch.buffers) + len(launch.scalars) for launch in launches)
        job, places, regions = bytearray(8 * words), {}, []  # slots that overlap are one region
        for slot in slots:
            start, stop = pointers[slot], pointers[slot] + sizes[slot]
            if not regions or start >= regions[-1][1]:
                job += bytes((start - len(job)) % SECTOR)  # as aligned as it was
                regions.append([start, start, len(job)])
            first, last, place = regions[-1]
            job += ctypes.string_at(last, max(stop - last, 0))
            regions[-1][1], places[slot] = max(last, stop), place + start - first
        job = padded(job, SECTOR)
        table = [len(job), 0, max((own[2] for own in scalars), default=0), len(launches)]
        for launch, own in zip(launches, scalars):
            table += [launch.code, len(launch.buffers), len(own)]
            table += [*(places[slot] + offset for slot, offset in launch.buffers), *own]
        job[: 8 * words] = b"".join(map(self.number, table))
        done = self.machine.run(self.folder, self.symbols, bytes(job))
        for first, last, place in regions:
            if (new := done[place : place + last - first]) != job[place : place + last - first]:
                ctypes.memmove(first, new, len(new))
        return struct.unpack_from("q", done, 8)[0]


def install(name):
    machine, cached_plan, sizes = MACHINES[name], backends._cached_plan, []

    def plan_with_sizes(graph, options):
        plan = cached_plan(graph, options)
        sizes[:] = *(x.span_bytes for x in graph.inputs), *plan.sizes
        return plan

    backends._cached_plan, backends.this_processor = plan_with_sizes, lambda: machine.processor
    TARGETS["c"] = replace(
        TARGETS["c"], executor=lambda launches, _: EmulatedExecutor(machine, launches, tuple(sizes))
    )

"""Where Triton's interpreter departs from compiled code.

Exported files get a copy of the source of `_corrections`, so it imports all that it needs itself.
"""

import inspect


def _corrections() -> list[tuple[object, str, object]]:
    """What to replace in the interpreter while a kernel runs: each owner, name and replacement."""
    from typing import Any

    import numpy as np
    import triton.language as tl
    from triton.runtime import interpreter

    builder, handle = interpreter.interpreter_builder, interpreter.TensorHandle
    plain_cast, plain_binary = builder.cast_impl, builder.binary_op
    patch_tensor = interpreter._patch_lang_tensor

    def with_index(tensor: Any, scope: Any) -> None:  # Triton 3.6 cannot `range` over an argument
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    def cast(source: Any, target: Any, *rounding: Any) -> Any:  # it truncates to bfloat16
        if source.dtype.scalar == tl.bfloat16:
            source = handle((source.data.astype(np.uint32) << 16).view(np.float32), tl.float32)
        if target.scalar != tl.bfloat16:
            return plain_cast(source, target)
        wide = source.data.astype(np.float32)
        bits = wide.view(np.uint32)
        nearest = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16  # ties go to the even one
        return handle(np.where(np.isnan(wide), 0x7FC0, nearest).astype(np.uint16), tl.bfloat16)

    def dot(a: Any, b: Any, total: Any, *rest: Any) -> Any:
        """It multiplies bfloat16's raw bits, and its last bits depend on the tiles' shapes."""
        left, right = (cast(x, tl.float32).data.astype(np.float64) for x in (a, b))
        return handle((left @ right + total.data).astype(total.data.dtype), total.dtype.scalar)

    def binary(a: Any, b: Any, function: Any) -> Any:
        """It labels a comparison with its operands' type, and computes on bfloat16's raw bits."""
        is_half = a.dtype.scalar == tl.bfloat16
        result = plain_binary(*(cast(x, tl.float32) if is_half else x for x in (a, b)), function)
        if result.data.dtype == np.bool_:
            return handle(result.data, tl.int1)
        return cast(result, tl.bfloat16) if is_half else result

    def scan(self: Any, given: Any) -> Any:
        """It would take one element at a time. A GPU, too, joins ever longer stretches."""
        parts = [x.handle.data.copy() for x in given]
        reach = 1
        rows = [part.swapaxes(0, self.axis) for part in parts]
        while reach < len(rows[0]):
            earlier = [
                self.to_tensor(np.roll(row, reach, 0), x.dtype) for row, x in zip(rows, given)
            ]
            later = [self.to_tensor(row, x.dtype) for row, x in zip(rows, given)]
            joined = self.combine_fn(*earlier, *later)
            for row, block in zip(rows, joined if len(rows) > 1 else [joined]):
                row[reach:] = block.handle.data[reach:]
            reach *= 2
        return [self.to_tensor(part, x.dtype) for part, x in zip(parts, given)]

    def assembly(text: str, constraints: str, values: Any, *rest: Any) -> Any:  # it has none
        from types import SimpleNamespace

        if not text.startswith("tanh.approx.f32"):
            raise NotImplementedError("inline assembly runs only on a GPU")
        result = handle(np.tanh(values[0].data), tl.float32)
        return SimpleNamespace(get_result=lambda number: result)

    return [
        (builder, "create_inline_asm", assembly),
        (interpreter.ScanOps, "generic_scan", scan),
        (interpreter, "_patch_lang_tensor", with_index),
        (builder, "cast_impl", cast),
        (builder, "create_fp_to_fp", cast),
        (builder, "create_dot", dot),
        (builder, "binary_op", binary),
    ]


def corrections_source() -> str:
    """The source of `_corrections`, which exported files include under that name."""
    return inspect.getsource(_corrections)

"""Prints a program as TVMScript."""

from itertools import accumulate, count
from operator import mul

from .program import INPUT_ROWS, ORDERS, THREADS, WRAPPED, Act, Use, uses
from .reference import MODULUS

HALF_AS_WIDE = {"int8": "uint8", "int16": "int8", "int32": "int16", "int64": "int32"}
OUTPUT = "X[tx] = acc[0]"


def script(program, shape, has_barriers):
    """Return a program's text. Without barriers, it also gives TVM no hint of what is uniform."""
    text = _Printer(program, shape, has_barriers).text()
    return text if has_barriers else text.replace("T.tvm_thread_invariant", "")


def _indented(lines):
    return [f"    {line}" for line in lines or ["T.evaluate(0)"]]


def _allocation(buffer, how="alloc_buffer"):
    size = buffer.rows * buffer.width
    return f'{buffer.name} = T.{how}(({size},), "{buffer.dtype}", scope="{buffer.scope}")'


def _local(name, dtype):
    return f'{name} = T.alloc_buffer((1,), "{dtype}", scope="local")'


class _Printer:
    def __init__(self, program, shape, has_barriers):
        self.program, self.numbers, self.has_barriers = program, count(), has_barriers
        self.axes = dict(zip("xyz", shape, strict=False))
        self.buffers = list(dict.fromkeys(use.buffer for use in uses(program)))
        self.homes = {
            b: self.home(b, program) if b.declared == "inner" else program for b in self.buffers
        }

    def home(self, buffer, block):
        """Return the innermost block that holds all uses of the buffer."""
        holders = [node for node in block if any(use.buffer == buffer for use in uses([node]))]
        inner = [
            b for b in getattr(holders[0], "blocks", ()) if any(u.buffer == buffer for u in uses(b))
        ]
        return self.home(buffer, inner[0]) if len(holders) == len(inner) == 1 else block

    def text(self):
        body = [_local("acc", "int32"), "acc[0] = 0", *self.block(self.program), OUTPUT]
        strides = accumulate([1, *self.axes.values()], mul)
        rank = " + ".join(
            f"{axis} * {step}" for axis, step in zip(self.axes, strides, strict=False)
        )
        threads = [f"tx = T.meta_var({rank})", *body]
        for axis, extent in self.axes.items():
            binding = f'for {axis} in T.thread_binding({extent}, thread="threadIdx.{axis}"):'
            threads = [binding, *_indented(threads)]
        lines = [
            _allocation(b, "sblock_alloc_buffer") for b in self.buffers if b.declared == "sblock"
        ]
        lines += ['for bx in T.thread_binding(1, thread="blockIdx.x"):', *_indented(threads)]
        arrays = (
            f'A: T.Buffer(({INPUT_ROWS}, {THREADS}), "int32"), X: T.Buffer(({THREADS},), "int32")'
        )
        return "\n".join(
            ["@T.prim_func(s_tir=True)", f"def main({arrays}, n: T.int32):", *_indented(lines), ""]
        )

    def block(self, block):
        lines = [
            _allocation(b)
            for b in self.buffers
            if self.homes[b] is block and b.declared != "sblock"
        ]
        if block is self.program:
            lines += self.aliases()
        for node in block:
            printer = (
                self.use
                if isinstance(node, Use)
                else self.act
                if isinstance(node, Act)
                else self.nest
            )
            lines += printer(node)
        return lines

    def aliases(self):
        """Make the views and the pointers at the top, far from their uses."""
        lines = []
        for use in uses(self.program):
            b = use.buffer
            if use.verb == "view":
                size = b.rows * b.width * (1 if b.dtype == "int8" else 2)
                how = f'"{HALF_AS_WIDE[b.dtype]}", data={b.name}.data, scope="{b.scope}"'
                lines.append(f"{b.name}_view = T.decl_buffer(({size},), {how})")
            elif use.verb == "pointer":
                lines.append(f"{b.name}_start = T.bind(T.address_of({b.name}[0]))")
        return list(dict.fromkeys(lines))

    def use(self, use):
        b, row = use.buffer, "r" if use.row == "all" else f"({use.row})"
        order = WRAPPED[use.salt % 3] if use.verb == "fill" else ORDERS[use.order]
        place = f"{row} * {b.width} + {order if use.writes else f'{order} % {b.width}'}"
        is_vector = b.dtype == "float32x4"
        held = f"{b.name}[{place}]"
        loaded = f"T.Shuffle([{held}], [{use.salt % 4}])" if is_vector else held
        if use.verb == "view":
            loaded = f"{b.name}_view[({place}) * {1 if b.dtype == 'int8' else 2}]"
        elif use.verb == "pointer":
            pointer = f"T.handle_add_byte_offset({b.name}_start, ({place}) * 4)"
            loaded = f'T.call_extern("int32", "atomicAdd", {pointer}, 0)'
        loaded, lines = f'T.Cast("int32", {loaded})', []
        if use.verb == "atomic":
            # Not // 2 * 2, which TVM simplifies wrongly for an index that falls with tx.
            pair = f"T.address_of({b.name}[({place}) & -2])"
            wide = f'T.reinterpret(T.handle("uint64", "{b.scope}").ty, {pair})'
            lines = [f"T.cuda.atomic_add({wide}, T.uint64(1))"]
        elif use.predicate:
            ends = f"T.address_of({held}), T.address_of(A[{use.salt % 8}, {order}])"
            lines = [f'T.ptx["cp.async.ca.shared.global"]({ends}, 4, pred={use.predicate})']
        elif use.verb == "copy":
            lines = [
                'with T.attr("default", "async_scope", 1):',
                f"    {held} = A[{use.salt % 8}, {order}]",
            ]
        elif use.writes:
            fresh = f"acc[0] + A[{use.salt % 8}, tx] + {use.salt} + {row}"
            value = f"({f'{loaded} + 1' if use.verb == 'update' else fresh}) % 100"
            value = use.salt if use.verb == "fill" else value
            value = (
                f'T.Broadcast(T.Cast("float32", {value}), 4)'
                if is_vector
                else f'T.Cast("{b.dtype}", {value})'
            )
            lines = [f"{held} = {value}"]
            if b.width < THREADS:
                lines = [f"if tx < {b.width}:", *_indented(lines)]
        else:
            if use.verb == "bind":
                name = f"bound{next(self.numbers)}"
                lines, loaded = [f"{name} = T.bind({loaded})"], name
            lines.append(f"acc[0] = (acc[0] * 3 + {loaded}) % {MODULUS}")
        if use.row == "all":
            lines = [f"for r in range({b.extent}):", *_indented(lines)]
        return lines + ["T.ptx.cp.async_.commit_group()"] * (use.verb == "copy")

    def act(self, act):
        if act.verb == "reduce":
            total, dtype = f"total{next(self.numbers)}", act.argument
            reducer = f"T.comm_reducer(lambda x, y: x + y, [T.{dtype}(0)])"
            part = f'T.Cast("{dtype}", acc[0] % 7)'
            result = ", ".join([f"{total}[0]", *self.axes])
            return [
                _local(total, dtype),
                f'with T.attr({reducer}, "reduce_scope", 0):',
                f"    T.tvm_thread_allreduce(T.uint32(1), {part}, T.bool(True), {result})",
                f'acc[0] = acc[0] + T.Cast("int32", {total}[0])',
            ]
        return {
            "sync": ['T.tvm_storage_sync("shared")'] * self.has_barriers,
            "wait": [f"T.ptx.cp.async_.wait_group({act.argument})"],
            "maybe": [f"T.ptx.cp.async_.{act.argument}"],
            "return": [OUTPUT, "T.thread_return()"],
        }.get(act.verb, [act.verb])

    def nest(self, nest):
        blocks, k = [self.block(block) for block in nest.blocks], nest.counter
        if nest.kind == "tail":
            return [f"if {nest.header}:", *_indented(self.act(Act("return"))), *blocks[0]]
        if nest.kind == "if":
            condition = f"T.tvm_thread_invariant({nest.header})" if nest.together else nest.header
            otherwise = ["else:", *_indented(blocks[1])] if blocks[1:] else []
            return [f"if {condition}:", *_indented(blocks[0]), *otherwise]
        if nest.kind == "while":
            step = [f"{k} = T.bind({k}_next[0])", f"{k}_next[0] = {k} + 1"]
            test = f"while T.tvm_thread_invariant({k}_next[0] < {nest.header}):"
            return [
                _local(f"{k}_next", "int32"),
                f"{k}_next[0] = 0",
                test,
                *_indented(step + blocks[0]),
            ]
        loop = "T.unroll" if nest.kind == "unroll" else "range"
        return [f"for {k} in {loop}({nest.header}):", *_indented(blocks[0])]

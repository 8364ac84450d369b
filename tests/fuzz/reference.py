"""Runs a program in numpy, with an array for each buffer. It knows nothing of TVM."""

import numpy as np

from .program import ORDERS, PARAMETER, THREADS, WRAPPED, Act, Use

MODULUS = 10007
UNWRITTEN = -1


class T:
    """What the kernels' conditions and indices use of TVMScript."""

    int64, uint32, uint64 = np.int64, np.uint32, np.uint64

    @staticmethod
    def Cast(dtype, values):
        return values.astype(dtype)


class Reference:
    """``output`` is the kernel's result. ``unwritten`` has the buffers that were read too soon."""

    def __init__(self, program, data):
        self.output = np.zeros(THREADS, np.int32)
        self.names = {"tx": np.arange(THREADS), "n": PARAMETER, "A": data, "acc": [self.output]}
        self.memory, self.unwritten = {}, {}
        self.jumped = {kind: np.zeros(THREADS, bool) for kind in ("break", "continue", "return")}
        self.run(program, np.ones(THREADS, bool))

    def value(self, text):
        return eval(text, {"T": T}, self.names)

    def run(self, block, active):
        """Return the threads that come out at the end."""
        for node in block:
            if not active.any():
                break
            if isinstance(node, Use):
                is_loop = node.row == "all"
                rows = range(self.value(node.buffer.extent)) if is_loop else [self.value(node.row)]
                for row in rows:
                    self.use(node, row, active)
            elif isinstance(node, Act):
                active = self.act(node, active)
            elif node.kind == "tail":
                active = self.run(node.blocks[0], active & ~self.value(node.header))
            elif node.kind == "if":
                taken = active & self.value(node.header)
                otherwise = node.blocks[1] if node.blocks[1:] else []
                active = self.run(node.blocks[0], taken) | self.run(otherwise, active & ~taken)
            else:
                active = self.loop(node, active)
        return active

    def act(self, node, active):
        if node.verb == "reduce":
            self.output += (self.output % 7).sum()
        elif node.verb in self.jumped:
            self.jumped[node.verb] = self.jumped[node.verb] | active
            return active & False
        return active

    def loop(self, node, entered):
        outer, active = self.jumped["continue"], entered
        for trip in range(self.value(node.header)):
            self.names[node.counter], self.jumped["continue"] = trip, entered & False
            active = self.run(node.blocks[0], active) | self.jumped["continue"]
        self.jumped["continue"] = outer
        return entered & ~self.jumped["return"]

    def use(self, node, row, active):
        buffer, tx, data = node.buffer, self.names["tx"], self.names["A"]
        cells = self.memory.setdefault(buffer, np.full((buffer.rows, buffer.width), UNWRITTEN))[row]
        if node.writes:
            active = active & (tx < buffer.width)
        if node.predicate:
            active = active & self.value(node.predicate)
        order = WRAPPED[node.salt % 3] if node.verb == "fill" else ORDERS[node.order]
        places = (self.value(order) % buffer.width)[active]
        if node.verb not in ("write", "copy", "fill") and (cells[places] == UNWRITTEN).any():
            self.unwritten[buffer] = True
        if node.verb == "write":
            cells[places] = ((self.output + data[node.salt % 8] + node.salt + row) % 100)[active]
        elif node.verb == "copy":
            cells[places] = data[node.salt % 8, places]
        elif node.verb == "fill":
            cells[places] = node.salt
        elif node.verb == "atomic":
            np.add.at(cells, places // 2 * 2, 1)
        elif node.verb == "update":
            cells[places] = (cells[places] + 1) % 100
        else:
            self.output[active] = (self.output[active] * 3 + cells[places]) % MODULUS

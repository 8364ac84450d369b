"""Small kernels, each right unmerged, and the bytes that their pool must have.

Every buffer here takes 256 bytes unless its size says otherwise.
"""

USE_B = "b[tx] = A[1, tx]\nX[1, tx] = b[flip]"


def _two(body):
    lines = []
    for line in body.strip("\n").splitlines():
        indent = line[: len(line) - len(line.lstrip())]
        is_use = line.strip() == "use b"
        lines += [indent + part for part in USE_B.splitlines()] if is_use else [line]
    return "a: float32[64]\nb: float32[64]\n" + "\n".join(lines)


SHARING = {
    "straight": """
a[tx] = A[0, tx]
X[0, tx] = a[flip]
use b""",
    "rewritten each trip": """
for k in range(n):
    a[tx] = A[k, tx]
    X[k + 2, tx] = a[flip]
    use b""",
    "rewritten in halves": """
for k in range(4):
    if tx < 32:
        a[tx] = A[k, tx]
    if tx >= 32:
        a[tx] = A[k + 1, tx]
    X[k + 2, tx] = a[flip]
    use b""",
    "rewritten by either arm": """
for k in range(4):
    if A[k, tx] > 50:
        a[tx] = A[k, tx]
    else:
        a[tx] = 0
    X[k + 2, tx] = a[flip]
    use b""",
    "rewritten under a fixed guard": """
for k in range(4):
    if tx < n:
        a[tx] = A[k, tx]
    X[k + 2, tx] = T.Select(flip < n, a[flip], T.float32(0))
    use b""",
    "rewritten part by part, ahead of the reads": """
for k in range(3):
    if tx < 16:
        a[tx] = A[k, tx]
    for part in range(3):
        if tx < 16:
            a[part * 16 + 16 + tx] = A[k + part, tx]
        X[k + 2, tx] = X[k + 2, tx] + a[part * 16 + flip % 32]
    use b""",
    "two live ranges": """
a[tx] = A[0, tx]
X[0, tx] = a[flip]
use b
a[flip] = A[2, tx]
X[2, tx] = a[tx]""",
    "uniform arms": """
if T.tvm_thread_invariant(A[0, 0] > 50):
    a[tx] = A[0, tx]
    X[0, tx] = a[flip]
else:
    use b""",
    "a branch on a parameter": """
if n > 1:
    a[tx] = A[0, tx]
    X[0, tx] = a[tx]
    b[tx] = A[1, tx]
    X[1, tx] = b[tx]""",
    "a uniform break": """
for k in range(4):
    a[tx] = A[k, tx]
    X[k + 2, tx] = a[flip]
    if k == n:
        break
    use b""",
    "a while loop": """
k = T.alloc_buffer((1,), "int32", scope="local")
k[0] = 0
while T.tvm_thread_invariant(k[0] < n):
    a[tx] = A[k[0], tx]
    X[k[0] + 2, tx] = a[flip]
    use b
    k[0] = k[0] + 1""",
    "an atomic before": """
a[tx] = A[0, tx]
sync()
T.evaluate(T.call_extern("float32", "atomicAdd", T.address_of(a[flip]), T.float32(1)))
sync()
X[0, tx] = a[tx]
use b""",
    "a copy that was waited for": """
T.s_tir.cp_async_raw("float32", a.data, tx, A.data, tx, 4)
T.ptx.cp.async_.commit_group()
T.ptx.cp.async_.wait_group(0)
sync()
X[0, tx] = a[flip]
use b""",
}

APART = {
    "an accumulator": """
a[tx] = 0
for k in range(4):
    a[tx] = a[tx] + A[k, tx]
    X[k + 2, tx] = a[flip]
    use b""",
    "written on the first trip": """
for k in range(4):
    if k == 0:
        a[tx] = A[0, tx]
    X[k + 2, tx] = a[flip]
    use b""",
    "written where the data says": """
a[tx] = 0
for k in range(4):
    if A[k, tx] > 50:
        a[tx] = A[k, tx]
    X[k + 2, tx] = a[flip]
    use b""",
    "half rewritten": """
a[tx] = 0
for k in range(4):
    if tx < 32:
        a[tx] = A[k, tx]
    X[k + 2, tx] = a[flip]
    use b""",
    "a ring": """
a[tx] = 0
for k in range(4):
    if tx < 32:
        a[k % 2 * 32 + tx] = A[k, tx]
    X[k + 2, tx] = a[flip]
    use b""",
    "rewritten by a loop that may not run": """
a[tx] = 0
for k in range(4):
    for _ in range(n - 3):
        a[tx] = A[k, tx]
    sync()
    X[k + 2, tx] = a[flip]
    use b""",
    "rewritten by a loop that threads leave": """
a[tx] = 0
for k in range(4):
    for j in range(2):
        if tx + j > 40:
            break
        a[tx] = A[k, tx]
    X[k + 2, tx] = a[flip]
    use b""",
    "read through a view": """
view = T.decl_buffer((64,), "float32", data=a.data, scope="shared")
a[tx] = A[0, tx]
use b
X[0, tx] = view[flip]""",
    "read in an index": """
a[tx] = T.Cast("float32", tx)
use b
X[0, tx] = A[0, T.Cast("int32", a[flip])]""",
    "used through a bound pointer": """
a[tx] = A[0, tx]
slot = T.bind(T.address_of(a[flip]))
use b
X[0, tx] = T.call_extern("float32", "atomicAdd", slot, T.float32(0))""",
    "a copy in flight": """
T.s_tir.cp_async_raw("float32", a.data, tx, A.data, tx, 4)
T.ptx.cp.async_.commit_group()
sync()
use b
T.ptx.cp.async_.wait_group(0)""",
    "divergent arms": """
if A[2, tx] > 50:
    a[tx] = A[0, tx]
    X[0, tx] = a[tx]
else:
    b[tx] = A[1, tx]
    X[0, tx] = b[tx]""",
    "after some threads return": """
a[tx] = A[0, tx]
sync()
if A[2, tx] > 50:
    T.thread_return()
X[0, tx] = a[flip]
b[tx] = A[1, tx]
X[1, tx] = b[tx]""",
    "in a loop that some threads leave": """
for k in range(4):
    a[tx] = A[k, tx]
    X[k + 2, tx] = a[tx]
    b[tx] = A[1, tx]
    X[1, tx] = b[tx]
    if tx < k * 16:
        break""",
}

TYPES = {
    "bool and a word": (
        """
mask: bool[64]
word: float32[1]
mask[tx] = A[0, tx] > 50
if tx == 9:
    word[0] = A[1, tx]
X[0, tx] = T.Select(mask[flip], word[0], T.float32(0))""",
        68,
    ),
    "bfloat16 under float64": (
        """
narrow: bfloat16[64]
wide: float64[64] dyn
narrow[tx] = T.Cast("bfloat16", A[0, tx])
X[0, tx] = T.Cast("float32", narrow[flip])
wide[tx] = T.Cast("float64", A[1, tx])
X[1, tx] = T.Cast("float32", wide[flip])""",
        512,
    ),
    "int4 viewed as words": (
        """
nibbles: int4[512]
words = T.decl_buffer((64,), "int32", data=nibbles.data, scope="shared")
words[tx] = T.Cast("int32", A[0, tx])
sync()
X[0, tx] = T.Cast("float32", words[flip])""",
        256,
    ),
    "vectors beside odd bytes": (
        """
odd: int8[61]
quads: float32x4[64]
if tx < 61:
    odd[tx] = T.Cast("int8", A[0, tx])
quads[tx] = A[1, T.ramp(tx // 4 * 4, 1, 4)]
X[tx // 16, T.ramp(tx % 16 * 4, 1, 4)] = quads[flip]
X[5, tx] = T.Cast("float32", odd[flip % 61])""",
        1085,
    ),
    "a reduction's scratch": (
        """
a: float32[64]
total = T.alloc_buffer((1,), "float32", scope="local")
a[tx] = A[0, tx]
mine = T.bind(a[flip])
with T.attr(T.comm_reducer(lambda x, y: x + y, [T.float32(0)]), "reduce_scope", 0):
    T.tvm_thread_allreduce(T.uint32(1), mine, T.bool(True), total[0], tx)
X[0, tx] = total[0] - mine""",
        264,
    ),
    "sunk into an unrolled loop": (
        """
a = T.sblock_alloc_buffer((64,), "float32", scope="shared")
b = T.sblock_alloc_buffer((64,), "float32", scope="shared")
for k in T.unroll(3):
    if k == 0:
        a[tx] = A[0, tx]
    X[k, tx] = a[flip]
    b[tx] = A[k + 1, tx]
    X[k + 4, tx] = b[flip]""",
        512,
    ),
}

SAMPLES = {
    **{name: (_two(body), 256) for name, body in SHARING.items()},
    **{name: (_two(body), 512) for name, body in APART.items()},
    **TYPES,
}


# What a user's file needs before a kernel.
IMPORTS = "import tvm\nfrom tvm.script import tirx as T\n"


# NVIDIA's architectures in the table of devices.
ARCHES = [70, 72, 75, 80, 86, 87, 88, 89, 90, 100, 101, 103, 110, 120, 121]


# A loop that can be pipelined.
RING = """
    a: float32[64]
    for k in range(8):
        a[tx] = A[k, tx]
        X[0, tx] = X[0, tx] + a[flip]
"""


# A kernel that calls other functions of its module.
MODULE = """
@I.ir_module
class Module:
    @T.prim_func(private=True, s_tir=True)
    def leaky(x: T.float32) -> T.float32:
        if x < T.float32(0):
            return x
        return x + x

    @T.prim_func(private=True, s_tir=True)
    def put(p: T.handle("float32"), i: T.int32, x: T.float32):
        P = T.decl_buffer((64,), "float32", data=p)
        P[i] = Module.leaky(x) + Module.leaky(-x)

    @T.prim_func(s_tir=True)
    def flip(A: T.Buffer((64,), "float32"), X: T.Buffer((64,), "float32")):
        bx = T.launch_thread("blockIdx.x", 1)
        tx = T.launch_thread("threadIdx.x", 64)
        a = T.alloc_buffer((64,), "float32", scope="shared")
        a[tx] = Module.leaky(A[tx])
        Module.put(X.data, tx, a[63 - tx])
"""

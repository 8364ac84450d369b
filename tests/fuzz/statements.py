"""Pieces of TIRx script that the generators of asynchronous kernels share."""

THREADS, ROWS = 128, 16
ROW_BYTES = 4 * THREADS
SYNC, FENCE = "T.cuda.cta_sync()", "T.ptx.fence.proxy.async_.shared__cta()"
LOAD = 'T.ptx["cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"]'
STORE = 'T.ptx["cp.async.bulk.global.shared::cta.bulk_group"]'
WGMMA = 'T.ptx["wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16"]'


def shared(name, count, dtype="float32"):
    return f'{name} = T.alloc_buffer(({count},), "{dtype}", scope="shared")'


def lines(*parts):
    return "\n".join(parts)

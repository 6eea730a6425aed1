"""Programmatic dependent launch: from sm_90 on, a kernel starts while the one before still runs.

A decode step is hundreds of kernels of a few microseconds each. Overlapped, each one's start and
the fetching of its weights hide behind the kernels before it.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def await_inputs(OVERLAP: tl.constexpr):
    """Every program calls this before it reads or writes a tensor."""
    if OVERLAP:
        gdc_launch_dependents()
        gdc_wait()


@triton.jit
def prefetch(data, start, stop, OVERLAP: tl.constexpr):
    """Ask for these bytes in the L2 cache. That is coherent, so this may precede `await_inputs`."""
    if OVERLAP:
        first = (data + start).to(tl.int64) & -16
        size = ((data + stop).to(tl.int64) - first).to(tl.int32) & -16
        tl.inline_asm_elementwise(
            """{
                .reg .pred leads;
                mov.u32 $0, %tid.x;
                setp.eq.u32 leads, $0, 0;
                setp.gt.and.s32 leads, $2, 0, leads;
                @leads cp.async.bulk.prefetch.L2.global [$1], $2;
            }""",
            "=&r,l,r",
            [first, size],
            dtype=tl.int32,
            is_pure=False,
            pack=1,
        )

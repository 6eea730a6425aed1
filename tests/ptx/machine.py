"""Blocks, warps and lanes: which instruction runs next, and for whom.

An instruction is a C function over the 32 lanes of a warp. Blocks run one after another, from the
last to the first, and each warp runs alone as far as the next barrier.
"""

import re

C = r"""
#include <math.h>
#include <setjmp.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef uint8_t u8; typedef uint16_t u16; typedef uint32_t u32; typedef uint64_t u64;
typedef int8_t s8; typedef int16_t s16; typedef int32_t s32; typedef int64_t s64;
typedef float f32; typedef double f64;

#define INLINE static inline __attribute__((always_inline))
#define APART static __attribute__((noinline))
#define FOR(i, count) for (int i = 0; i < (count); i++)
#define LANES _Pragma("GCC ivdep") FOR(lane, 32)
#define TAKES_PART (mask >> lane & 1)
#define ACTIVE_LANES FOR(lane, 32) if (TAKES_PART)
#define ALL 0xffffffffu
#define MOST_COPIES 8192

typedef struct History History;
typedef struct { u64 start, stop; History *history; } Range;
typedef struct Signal { u64 address; u32 *seen; struct Signal *next; } Signal;
typedef struct { s64 at, block, warp, lane; char message[200]; } Fault;
typedef struct { u32 address, size, lane, group; } Copy;

typedef struct {
    u32 index, count;  // in the grid
    Range *ranges;  // sorted, and apart; for these three lines, see global_memory.py
    u32 range_count, *seen, *acquired;
    Signal *signals;
    u8 *shared;
    u32 shared_bytes, *written, *read;  // a stamp for each byte; see shared_memory.py
    u32 clock, synced;  // the clock ticks at every barrier; `synced` is the whole block's last
    u64 steps;
    Fault *fault;
    jmp_buf escape;
} Block;

typedef struct {
    Block *block;
    u8 *registers;
    u32 index, live, synced;
    int at, next[32];  // the running instruction, and where each lane goes on
    u32 groups[32], copy_count;  // of cp.async: committed, and in flight
    Copy copies[MOST_COPIES];
} Warp;

#define FAIL(who, ...) do { \
    Fault *fault = warp->block->fault; \
    fault->at = warp->at, fault->block = warp->block->index; \
    fault->warp = warp->index, fault->lane = who; \
    snprintf(fault->message, sizeof fault->message, __VA_ARGS__); \
    longjmp(warp->block->escape, 1); \
} while (0)
"""

PLAIN, COLLECTIVE, BARRIER, BRANCH, EXIT = range(5)
MOST_OPERANDS = 14  # mma's

SCHEDULER = r"""
enum { PLAIN, COLLECTIVE, BARRIER, BRANCH, EXIT };

typedef struct {
    void (*run)(Warp *, u32 mask, const s32 *operands);
    s32 kind, guard, negated, target, operands[14];
} Instruction;

typedef struct { u64 offset, bits, value; } Uniform;

INLINE void send(Warp *warp, u32 mask, int to) { ACTIVE_LANES warp->next[lane] = to; }

INLINE u32 lanes_at(Warp *warp, int at) {
    u32 mask = 0;
    LANES mask |= (u32)(warp->next[lane] == at) << lane;
    return mask & warp->live;
}

INLINE int earliest(Warp *warp, u32 mask) {
    int at = INT32_MAX;
    ACTIVE_LANES if (warp->next[lane] < at) at = warp->next[lane];
    return at;
}

INLINE u32 guarded(Warp *warp, const Instruction *instruction) {
    if (instruction->guard < 0) return ALL;
    u32 mask = 0, *predicate = (void *)(warp->registers + instruction->guard);
    LANES mask |= (predicate[lane] & 1) << lane;
    return instruction->negated ? ~mask : mask;
}

// Returns 1 at a barrier and 0 at the end. Of lanes that have parted, the hindmost run until they
// meet others; those that come to a collective instruction are parked until all have.
static int advance(Warp *warp, const Instruction *code) {
    for (u32 parked = 0; warp->live;) {
        if (parked == warp->live) FAIL(0, "the lanes of a warp wait at different instructions");
        int at = earliest(warp, warp->live & ~parked);
        u32 group = lanes_at(warp, at);
        int others = earliest(warp, warp->live & ~parked & ~group);
        parked &= ~group;
        while (group && at < others) {
            const Instruction *instruction = code + (warp->at = at++);
            u32 mask = group & guarded(warp, instruction);
            if (!mask) continue;
            if (instruction->kind == PLAIN) {
                instruction->run(warp, mask, instruction->operands);
            } else if (instruction->kind == EXIT) {
                warp->live &= ~mask, group &= ~mask;
            } else if (instruction->kind == BRANCH) {
                if (++warp->block->steps >> 22 || warp->block->clock >> 19)  // a stamp has 20 bits
                    FAIL(0, "the block does not end");
                send(warp, mask, instruction->target), group &= ~mask;
                break;
            } else if (group != warp->live) {
                send(warp, group, --at);
                if (lanes_at(warp, at) != warp->live) parked |= lanes_at(warp, at);
                break;
            } else if (mask != (instruction->kind == BARRIER ? warp->live : ALL)) {
                FAIL(__builtin_ctz(~mask), "a lane stays out of an instruction of the whole warp");
            } else if (instruction->kind == BARRIER) {
                send(warp, group, at);
                return 1;
            } else {
                instruction->run(warp, mask, instruction->operands);
            }
        }
        send(warp, group, at);
    }
    return 0;
}

static void run_block(Block *block, Warp *warps, int count, const Instruction *code) {
    memset(block->shared, 0xff, block->shared_bytes);  // NaNs, in every type
    memset(block->written, 0, 4 * block->shared_bytes);
    memset(block->read, 0, 4 * block->shared_bytes);
    block->clock = block->steps = 0;
    for (int waiting = 1; waiting;) {
        block->synced = ++block->clock, waiting = 0;
        if (block->acquired) learn(block, &block->seen, block->acquired);
        FOR(w, count) waiting |= advance(warps + w, code);
    }
    free(block->seen), free(block->acquired), block->seen = block->acquired = NULL;
}

// The first registers are parse.SPECIAL, in that order.
static void start_warp(Warp *warp, u64 index, const u64 *grid) {
    u32 (*special)[32] = (void *)warp->registers;
    LANES special[0][lane] = 32 * warp->index + lane, special[1][lane] = lane;
    FOR(axis, 3) {
        LANES special[2 + axis][lane] = index % grid[axis], special[5 + axis][lane] = grid[axis];
        index /= grid[axis];
    }
    warp->live = ALL, warp->synced = warp->copy_count = 0;
    LANES warp->next[lane] = warp->groups[lane] = 0;
}

void FUNCTION(
    const Instruction *code, u64 file_bytes, const Uniform *uniforms, u64 uniform_count,
    Range *ranges, u64 range_count, const u64 *grid, u64 count, u64 shared, Fault *fault
) {
    Block block = {
        .count = grid[0] * grid[1] * grid[2], .ranges = ranges, .range_count = range_count,
        .shared = malloc(shared), .written = malloc(4 * shared), .read = malloc(4 * shared),
        .shared_bytes = shared, .fault = fault,
    };
    Warp *warps = malloc(count * sizeof(Warp));
    u8 *files = memset(aligned_alloc(128, count * file_bytes), 0xff, count * file_bytes);
    FOR(w, count) {
        warps[w].block = &block, warps[w].index = w, warps[w].registers = files + w * file_bytes;
        FOR(u, uniform_count) {
            void *lanes = warps[w].registers + uniforms[u].offset;
            if (uniforms[u].bits == 64) { LANES ((u64 *)lanes)[lane] = uniforms[u].value; }
            else { LANES ((u32 *)lanes)[lane] = uniforms[u].value; }
        }
    }
    if (!setjmp(block.escape)) {
        for (block.index = block.count; block.index--;) {
            FOR(w, count) start_warp(warps + w, block.index, grid);
            run_block(&block, warps, count, code);
        }
    }
    for (Signal *next; block.signals; block.signals = next)
        next = block.signals->next, free(block.signals->seen), free(block.signals);
    FOR(r, range_count) free(ranges[r].history);
    free(block.seen), free(block.acquired);
    free(files), free(warps), free(block.shared), free(block.written), free(block.read);
}
"""

_CONTROL = {
    r"bra(\.uni)?": BRANCH,
    r"ret|exit": EXIT,
    r"bar\.sync|barrier(\.cta)?\.sync(\.aligned)?": BARRIER,
}


def control(opcode):
    """The kind of an instruction that the scheduler runs itself; None for any other."""
    return next((kind for name, kind in _CONTROL.items() if re.fullmatch(name, opcode)), None)

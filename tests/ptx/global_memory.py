"""Checks each access to global memory: its bounds, its alignment, and races between warps.

From a launch's first write to a tensor on, each two bytes of it note their last writer and one
reader. Within a block, a barrier must lie between a write and another warp's read, in either order.
Between blocks: a barrier, a release, an acquire at the same address, and a barrier again. Two
writes may meet, as those of padding do.
"""

C = r"""
typedef struct { u32 block, time : 26, warp : 6; } Visit;  // a time of 0 is never
struct History { Visit written, read; };

APART Range *search(Warp *warp, int lane, u64 address, u32 size) {
    Range *ranges = warp->block->ranges;
    int low = 0, high = warp->block->range_count;
    while (low < high) {
        int middle = (low + high) / 2;
        if (ranges[middle].start <= address) low = middle + 1; else high = middle;
    }
    if (!low) FAIL(lane, "out of bounds: %#lx is before every tensor", address);
    Range *range = ranges + low - 1;
    if (address >= range->stop || address + size > range->stop)
        FAIL(lane, "out of bounds: %u bytes at byte %lu of a tensor of %lu", size,
             address - range->start, range->stop - range->start);
    return range;
}

// `likely` saves the search, since lanes mostly use one tensor.
INLINE Range *locate(Warp *warp, int lane, u64 address, u32 size, Range *likely) {
    if (address % size) FAIL(lane, "misaligned: %u bytes at %#lx", size, address);
    if (likely->start <= address && address < likely->stop && address + size <= likely->stop)
        return likely;
    return search(warp, lane, address, size);
}

INLINE int precedes(Warp *warp, Visit visit) {
    Block *block = warp->block;
    if (visit.block == block->index) return visit.warp == warp->index || visit.time < block->synced;
    return !visit.time || (block->seen && visit.time < block->seen[visit.block]);
}

APART void visit(Warp *warp, int lane, u64 address, u32 size, Range *range, const void *written) {
    u64 first = range->start / 2;
    if (!range->history) range->history = calloc(range->stop / 2 - first + 1, sizeof(History));
    Visit mine = {warp->block->index, warp->block->clock, warp->index};
    int changes = written && memcmp((void *)address, written, size);
    for (u64 pair = address / 2; 2 * pair < address + size; pair++) {
        History *history = range->history + (pair - first);
        Visit other = written ? history->read : history->written;
        if ((changes || !written) && !precedes(warp, other))
            FAIL(lane, "race: byte %lu of a tensor is %s warp %u of block %u %s it, with nothing "
                 "to order them", address - range->start, written ? "written after" : "read after",
                 other.warp, other.block, written ? "read" : "wrote");
        if (written) history->written = mine;
        else if (precedes(warp, history->read)) history->read = mine;
    }
}

INLINE void load_global(Warp *warp, int lane, u64 address, void *to, u32 size, Range *range) {
    if (range->history) visit(warp, lane, address, size, range, NULL);
    memcpy(to, (void *)address, size);
}

INLINE void store_global(Warp *warp, int lane, u64 address, void *from, u32 size, Range *range) {
    visit(warp, lane, address, size, range, from);
    memcpy((void *)address, from, size);
}

// Knowledge is a vector clock: for each block, the time before which its visits are over.
APART void learn(Block *block, u32 **knowledge, const u32 *news) {
    if (!*knowledge) *knowledge = calloc(block->count, sizeof(u32));
    if (news) FOR(b, block->count) (*knowledge)[b] = MAX((*knowledge)[b], news[b]);
}

APART Signal *signal_at(Block *block, u64 address) {
    Signal **signal = &block->signals;
    while (*signal && (*signal)->address != address) signal = &(*signal)->next;
    if (!*signal) (*signal = calloc(1, sizeof(Signal)))->address = address;
    return *signal;
}

INLINE void release(Warp *warp, u64 address) {
    Signal *signal = signal_at(warp->block, address);
    learn(warp->block, &signal->seen, warp->block->seen);
    learn(warp->block, &signal->seen, warp->block->acquired);
    signal->seen[warp->block->index] = warp->block->synced;
}

// The other threads learn of it at their next barrier.
INLINE void acquire(Warp *warp, u64 address) {
    learn(warp->block, &warp->block->acquired, signal_at(warp->block, address)->seen);
}
"""

"""Checks each access to shared memory: its bounds, its alignment, and races between threads.

Each byte has a stamp of who last wrote it and when, and another of who has read it. Two threads
race if one of them writes, and no barrier that both passed lies between them.
"""

C = r"""
// A stamp is the clock, then six bits each of warp and lane, which may say SEVERAL.
#define SEVERAL 63
#define IN_FLIGHT ALL

INLINE u32 stamp(Warp *warp, int lane) {
    return warp->block->clock << 12 | warp->index << 6 | lane;
}

// Whether no barrier has come since a stamp, if it is another warp's; and if it is any thread's.
INLINE u32 other_warp(Warp *warp, u32 earlier) {
    return (earlier >> 12 >= warp->block->synced) & ((earlier >> 6 & 63) != warp->index);
}
INLINE u32 unordered(Warp *warp, u32 earlier, u32 mine) {
    u32 other_lane = ((earlier & 63) != (mine & 63)) | ((mine & 63) == SEVERAL);
    u32 since = MAX(warp->synced, warp->block->synced);
    return other_warp(warp, earlier) | other_lane & (earlier >> 12 >= since);
}

INLINE u32 joined(Warp *warp, u32 earlier, u32 mine) {
    u32 several = other_warp(warp, earlier) ? SEVERAL << 6 | SEVERAL : SEVERAL;
    return unordered(warp, earlier, mine) ? mine | several : mine;
}

INLINE u8 *shared(Warp *warp, int lane, u32 address, u32 size) {
    u32 bytes = warp->block->shared_bytes;
    if (address % size) FAIL(lane, "misaligned: %u bytes at shared byte %u", size, address);
    if ((u64)address + size > bytes)
        FAIL(lane, "out of bounds: %u bytes at shared byte %u of %u", size, address, bytes);
    return warp->block->shared + address;
}

APART void race(Warp *warp, int lane, u32 at, u32 size, char *how) {
    FOR(i, size) if (warp->block->written[at + i] == IN_FLIGHT)
        FAIL(lane, "race: shared byte %u is used before its cp.async was waited for", at + i);
    FAIL(lane, "race: shared byte %u is %s, with no barrier between", at, how);
}

INLINE void load_shared(Warp *warp, int lane, u32 address, void *to, u32 size) {
    memcpy(to, shared(warp, lane, address, size), size);
    u32 *written = warp->block->written + address, *read = warp->block->read + address;
    u32 mine = stamp(warp, lane), races = 0;
    _Pragma("GCC ivdep") FOR(i, size)
        races |= unordered(warp, written[i], mine), read[i] = joined(warp, read[i], mine);
    if (races) race(warp, lane, address, size, "read after another thread wrote it");
}

// Of the lanes that store to one address in one instruction, one is heard: here the lowest.
INLINE u32 heard(u32 mask, const u32 *addresses) {
    for (int first = 0; first < 31; first++) if (mask >> first & 1) {
        u32 same = 0;
        LANES same |= (u32)(addresses[lane] == addresses[first]) << lane;
        mask &= ~same | 1u << first;
    }
    return mask;
}

// Triton lets all who hold a copy of a value store it. In any order, the result is the same.
INLINE void store_shared(Warp *warp, int lane, u32 address, const void *from, u32 size) {
    u8 *bytes = shared(warp, lane, address, size);
    u32 *written = warp->block->written + address, *read = warp->block->read + address;
    u32 mine = stamp(warp, lane), after_read = 0, after_write = 0;
    FOR(i, size) after_read |= unordered(warp, read[i], mine);
    FOR(i, size) after_write |= unordered(warp, written[i], mine);
    if (after_read) race(warp, lane, address, size, "written after another thread read it");
    if (after_write && memcmp(bytes, from, size))
        race(warp, lane, address, size, "given different values by two threads");
    FOR(i, size) written[i] = joined(warp, written[i], mine);
    memcpy(bytes, from, size);
}

// The bytes arrive at once, but nobody may use them until their thread has waited.
INLINE void start_copy(Warp *warp, int lane, u32 address, const void *from, u32 size) {
    if (warp->copy_count == MOST_COPIES) FAIL(lane, "too many copies in flight for the executor");
    store_shared(warp, lane, address, from, size);
    FOR(i, size) warp->block->written[address + i] = IN_FLIGHT;
    warp->copies[warp->copy_count++] = (Copy){address, size, lane, warp->groups[lane]};
}

INLINE void await_copies(Warp *warp, u32 mask, u32 pending_groups) {
    u32 kept = 0;
    FOR(c, warp->copy_count) {
        Copy copy = warp->copies[c];
        if (mask >> copy.lane & 1 && copy.group + pending_groups < warp->groups[copy.lane])
            FOR(i, copy.size) warp->block->written[copy.address + i] = stamp(warp, copy.lane);
        else
            warp->copies[kept++] = copy;
    }
    warp->copy_count = kept;
}
"""

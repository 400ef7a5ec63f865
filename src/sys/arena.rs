//! Where the heap's memory comes from: best fit within small segments, and a mapping of its own for each large block.
//!
//! The allocator of zig's C library rounds every block up to a power of two and never gives one back, so one large
//! manifest would cost its RAM for good. This one returns each segment that falls empty, whichever C library is linked.

use std::alloc::{GlobalAlloc, Layout};
use std::cell::Cell;
use std::ptr::null_mut;
use std::sync::Mutex;

use dlmalloc::Dlmalloc;
use rustix::mm::{MapFlags, MremapFlags, ProtFlags, mmap_anonymous, mremap, munmap};

use super::lock;

/// One block that lives long holds on to this much at most.
const SEGMENT_BYTES: usize = 128 << 10;
/// A block of this size costs only the pages that are touched, and none once it is freed.
const LARGE_BYTES: usize = 32 << 10;
const SMALLEST_PAGE: usize = 4096;
/// How many frees of 256 bytes or more pass between two looks for empty segments.
const LOOK_EVERY: usize = 1024;

/// Only a process with one thread forks, so no child finds this locked.
static SMALL_BLOCKS: Mutex<Dlmalloc<Segments>> = {
    let mut blocks = Dlmalloc::new_with_allocator(Segments { made: Cell::new(0) });
    assert!(blocks.set_granularity(SEGMENT_BYTES));
    blocks.set_max_release_check_rate(LOOK_EVERY);
    Mutex::new(blocks)
};

pub struct Arena;

/// An idle node frees too little for empty segments to be noticed otherwise.
pub async fn trim_on_each_tick() {
    loop {
        super::tick::next_tick().await;
        trim();
    }
}

fn trim() {
    // SAFETY: it unmaps only segments in which no block is in use.
    unsafe { lock(&SMALL_BLOCKS).trim(0) };
}

fn is_large(size: usize, align: usize) -> bool {
    size >= LARGE_BYTES && align <= SMALLEST_PAGE
}

fn map(size: usize) -> *mut u8 {
    // SAFETY: the kernel picks an address that nothing uses.
    let mapped = unsafe { mmap_anonymous(null_mut(), size, ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE) };
    mapped.map_or(null_mut(), <*mut _>::cast)
}

// SAFETY: a block's layout alone decides where it comes from, and callers give the same layout back. Mappings are
// aligned to a page and zeroed. Neither path allocates or unwinds.
unsafe impl GlobalAlloc for Arena {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        if is_large(layout.size(), layout.align()) {
            return map(layout.size());
        }
        // SAFETY: a layout's alignment is a power of two.
        unsafe { lock(&SMALL_BLOCKS).malloc(layout.size(), layout.align()) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        if is_large(layout.size(), layout.align()) {
            return map(layout.size());
        }
        // SAFETY: as in `alloc`.
        unsafe { lock(&SMALL_BLOCKS).calloc(layout.size(), layout.align()) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the block came from the same branch of `alloc`, and is not used again.
        unsafe {
            if is_large(layout.size(), layout.align()) {
                let _ = munmap(block.cast(), layout.size());
            } else {
                lock(&SMALL_BLOCKS).c_free(block);
            }
        }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, new_size: usize) -> *mut u8 {
        let (size, align) = (layout.size(), layout.align());
        // SAFETY: the block came from `alloc` with this layout, and the caller vouches for the new size.
        unsafe {
            match (is_large(size, align), is_large(new_size, align)) {
                (true, true) => {
                    mremap(block.cast(), size, new_size, MremapFlags::MAYMOVE).map_or(null_mut(), <*mut _>::cast)
                }
                (false, false) => lock(&SMALL_BLOCKS).realloc(block, size, align, new_size),
                _ => {
                    let moved = self.alloc(Layout::from_size_align_unchecked(new_size, align));
                    if !moved.is_null() {
                        moved.copy_from_nonoverlapping(block, size.min(new_size));
                        self.dealloc(block, layout);
                    }
                    moved
                }
            }
        }
    }
}

struct Segments {
    made: Cell<u32>,
}

// SAFETY: each segment is a fresh mapping of the size that is reported, and is unmapped only when it is given back.
unsafe impl dlmalloc::Allocator for Segments {
    fn alloc(&self, size: usize) -> (*mut u8, usize, u32) {
        // Neighbours with equal flags would be merged, and then returned only together. The lowest bit must be clear.
        self.made.set(self.made.get().wrapping_add(2));
        (map(size), size, self.made.get())
    }

    fn remap(&self, _: *mut u8, _: usize, _: usize, _: bool) -> *mut u8 {
        null_mut()
    }

    fn free_part(&self, _: *mut u8, _: usize, _: usize) -> bool {
        false
    }

    fn free(&self, segment: *mut u8, size: usize) -> bool {
        // SAFETY: dlmalloc passes a whole segment in which no block is in use.
        unsafe { munmap(segment.cast(), size) }.is_ok()
    }

    /// Whole segments are released only if this holds.
    fn can_release_part(&self, _: u32) -> bool {
        true
    }

    fn allocates_zeros(&self) -> bool {
        true
    }

    fn page_size(&self) -> usize {
        rustix::param::page_size()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_keep_their_bytes_and_alignment_across_both_kinds_of_size() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut blocks: Vec<(*mut u8, Layout, u8)> = Vec::new();
        for round in 0..3000 {
            let size = random.usize(1..=[64, 2000, 3 * LARGE_BYTES][round % 3]);
            // SAFETY: each block is used within its size, and given back with its layout.
            unsafe {
                let (block, layout) = if blocks.len() > 40 {
                    let (old, layout, fill) = blocks.swap_remove(random.usize(..blocks.len()));
                    if random.bool() {
                        Arena.dealloc(old, layout);
                        trim();
                        continue;
                    }
                    let (block, kept) = (Arena.realloc(old, layout, size), size.min(layout.size()));
                    assert!(std::slice::from_raw_parts(block, kept) == vec![fill; kept]);
                    (block, Layout::from_size_align(size, layout.align()).unwrap())
                } else {
                    let layout = Layout::from_size_align(size, 1 << random.u32(0..15)).unwrap();
                    let block = Arena.alloc_zeroed(layout);
                    assert!(std::slice::from_raw_parts(block, size) == vec![0; size]);
                    (block, layout)
                };
                assert!(block.addr().is_multiple_of(layout.align()));
                let fill = random.u8(1..);
                block.write_bytes(fill, size);
                blocks.push((block, layout, fill));
            }
        }
    }
}

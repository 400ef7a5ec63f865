//! The global allocator. It counts, so that the cost of a code path can be read from a running node and held in tests.

use std::alloc::{GlobalAlloc, Layout};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::arena::Arena;

#[global_allocator]
static HEAP: Counting = Counting;
static ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);
static BYTES: AtomicUsize = AtomicUsize::new(0);

/// How many blocks this process has asked for or resized. It wraps.
pub fn allocations() -> usize {
    ALLOCATIONS.load(Relaxed)
}

/// What the blocks in use were asked to hold. Unlike resident memory, it rises only if something is kept.
pub fn bytes_in_use() -> usize {
    BYTES.load(Relaxed)
}

/// `growth` is negative, in two's complement, for a block that shrank.
fn count(block: *mut u8, growth: usize) -> *mut u8 {
    ALLOCATIONS.fetch_add(1, Relaxed);
    if !block.is_null() {
        BYTES.fetch_add(growth, Relaxed);
    }
    #[cfg(test)]
    testing::count();
    block
}

struct Counting;

// SAFETY: every call goes to `Arena` with its arguments unchanged, and counting neither allocates nor unwinds.
// Inlined, the count would be repeated at each of thousands of call sites.
unsafe impl GlobalAlloc for Counting {
    #[inline(never)]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller vouches that the size is not zero.
        count(unsafe { Arena.alloc(layout) }, layout.size())
    }

    #[inline(never)]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller vouches that the size is not zero.
        count(unsafe { Arena.alloc_zeroed(layout) }, layout.size())
    }

    #[inline(never)]
    unsafe fn realloc(&self, block: *mut u8, layout: Layout, new_size: usize) -> *mut u8 {
        // SAFETY: each of our blocks came from `Arena`, and the caller vouches for its layout and the new size.
        count(unsafe { Arena.realloc(block, layout, new_size) }, new_size.wrapping_sub(layout.size()))
    }

    #[inline(never)]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        BYTES.fetch_sub(layout.size(), Relaxed);
        // SAFETY: each of our blocks came from `Arena`, and the caller vouches for its layout.
        unsafe { Arena.dealloc(block, layout) }
    }
}

/// Counts for one test, whatever the others and its own servers do meanwhile.
#[cfg(test)]
pub mod testing {
    use std::cell::Cell;

    use super::*;

    const ROUNDS: usize = 21;

    thread_local!(static TALLY: Cell<Option<&'static AtomicUsize>> = const { Cell::new(None) });

    pub(super) fn count() {
        if let Some(tally) = TALLY.get() {
            tally.fetch_add(1, Relaxed);
        }
    }

    /// Makes a new thread's work count for the test that started it.
    pub fn inherit(work: Box<dyn FnOnce() + Send>) -> Box<dyn FnOnce() + Send> {
        let tally = TALLY.take();
        let counted = Box::new(move || {
            TALLY.set(tally);
            work();
        });
        TALLY.set(tally);
        counted
    }

    /// The allocations of the cheapest of several rounds, on this thread and its pool threads. The first round fills
    /// caches, and a busy machine may split a read or a wait in any.
    fn least(round: &mut dyn FnMut()) -> usize {
        let tally: &AtomicUsize = Box::leak(Box::default());
        TALLY.set(Some(tally));
        let counts = [(); ROUNDS].map(|()| {
            round();
            tally.swap(0, Relaxed)
        });
        TALLY.set(None);
        eprintln!("allocations in each round: {counts:?}");
        counts.into_iter().min().unwrap_or_default()
    }

    /// On this thread and the threads that it starts.
    pub fn allocations_of(work: &mut dyn FnMut()) -> usize {
        let tally: &AtomicUsize = Box::leak(Box::default());
        TALLY.set(Some(tally));
        work();
        TALLY.set(None);
        tally.load(Relaxed)
    }

    /// `recorded` allows for a round in which every wait blocks, so that no timing can fail the test.
    #[track_caller]
    pub fn assert_allocates_at_most(recorded: usize, mut round: impl FnMut()) {
        let count = least(&mut round);
        assert!(count <= recorded, "this steady-state path allocates {count} times, and {recorded} are recorded");
    }

    #[test]
    fn blocks_are_counted_on_pool_threads_too() {
        let blocks = |count| (0..count).for_each(|_| drop(std::hint::black_box(Box::new(1))));
        let on_thread = |count| {
            least(&mut || {
                crate::sys::pool::spawn_thread("test", Box::new(move || blocks(count))).unwrap().join().unwrap()
            })
        };
        let before = allocations();
        assert_eq!((least(&mut || blocks(3)), on_thread(5) - on_thread(0)), (3, 5));
        assert!(allocations() - before >= 8 * ROUNDS);
    }
}

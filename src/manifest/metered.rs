//! Limits how far saphyr reads ahead. A list or map in brackets could be a key, so the scanner holds all of its
//! tokens, at about 100 bytes each, before it gives the first event.

use std::cell::Cell;

use saphyr_parser::{BufferedInput, Input};

pub const MAX_AHEAD: usize = 100_000;

/// Counts tokens in `ahead`, which the caller resets at each event. Above `MAX_AHEAD`, the text ends early.
pub fn input<'a>(text: &'a str, ahead: &'a Cell<usize>) -> impl Input + 'a {
    Metered { inner: BufferedInput::new(text.chars().take_while(|_| ahead.get() <= MAX_AHEAD)), ahead }
}

struct Metered<'a, T> {
    inner: T,
    ahead: &'a Cell<usize>,
}

impl<T: Input> Input for Metered<'_, T> {
    /// The scanner looks for a byte-order mark once before each token, and never within one.
    fn next_char_is(&self, c: char) -> bool {
        self.ahead.set(self.ahead.get() + usize::from(c == '\u{feff}'));
        self.inner.next_char_is(c)
    }

    fn lookahead(&mut self, count: usize) {
        self.inner.lookahead(count)
    }

    fn buflen(&self) -> usize {
        self.inner.buflen()
    }

    fn bufmaxlen(&self) -> usize {
        self.inner.bufmaxlen()
    }

    fn raw_read_ch(&mut self) -> char {
        self.inner.raw_read_ch()
    }

    fn raw_read_non_breakz_ch(&mut self) -> Option<char> {
        self.inner.raw_read_non_breakz_ch()
    }

    fn skip(&mut self) {
        self.inner.skip()
    }

    fn skip_n(&mut self, count: usize) {
        self.inner.skip_n(count)
    }

    fn peek(&self) -> char {
        self.inner.peek()
    }

    fn peek_nth(&self, n: usize) -> char {
        self.inner.peek_nth(n)
    }

    fn peek_opt(&self) -> Option<char> {
        self.inner.peek_opt()
    }
}

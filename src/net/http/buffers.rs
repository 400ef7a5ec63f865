//! A connection's input and output, in one block of which only the pages in use take RAM.
//!
//! ureq's own buffers are filled with zeros, which costs each connection all of them.

use std::ops::Range;

pub struct Buffers {
    /// Input, then output.
    block: Box<[u8]>,
    input_size: usize,
    unread: Range<usize>,
    /// Whether the last look at the input used any of it. If not, it is too short to parse.
    progress: bool,
}

impl Buffers {
    pub fn new(input_size: usize, output_size: usize) -> Self {
        Self { block: vec![0; input_size + output_size].into(), input_size, unread: 0..0, progress: false }
    }
}

impl ureq::unversioned::transport::Buffers for Buffers {
    fn output(&mut self) -> &mut [u8] {
        &mut self.block[self.input_size..]
    }

    fn input(&self) -> &[u8] {
        &self.block[self.unread.clone()]
    }

    fn input_append_buf(&mut self) -> &mut [u8] {
        self.tmp_and_output().0
    }

    fn input_appended(&mut self, amount: usize) {
        self.unread.end = (self.unread.end + amount).min(self.input_size);
    }

    fn input_consume(&mut self, amount: usize) {
        self.progress = amount > 0;
        self.unread.start = (self.unread.start + amount).min(self.unread.end);
    }

    fn tmp_and_output(&mut self) -> (&mut [u8], &mut [u8]) {
        self.block.copy_within(self.unread.clone(), 0);
        self.unread = 0..self.unread.len();
        let (input, output) = self.block.split_at_mut(self.input_size);
        (&mut input[self.unread.end..], output)
    }

    fn can_use_input(&self) -> bool {
        self.progress && !self.unread.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use ureq::unversioned::transport::Buffers as _;

    #[test]
    fn unread_input_survives_more_input_and_output() {
        let mut buffers = super::Buffers::new(4, 2);
        buffers.input_append_buf().copy_from_slice(b"abcd");
        buffers.input_appended(4);
        buffers.input_consume(3);
        buffers.output().copy_from_slice(b"xy");
        buffers.input_append_buf().copy_from_slice(b"efg");
        buffers.input_appended(3);
        assert!(buffers.input() == b"defg" && buffers.can_use_input());
        buffers.input_consume(0);
        assert!(!buffers.can_use_input() && buffers.output() == b"xy");
    }
}

//! RecordIO: a decimal count, a line feed, and that many bytes. No I/O.

use crate::sys::{Error, Result};

/// Room for a launch that carries the largest archive of static pods and the largest pod.
pub const MAX_RECORD_BYTES: usize = 32 << 20;
const MAX_DIGITS: usize = 20;

#[derive(Default)]
pub struct Decoder {
    digits: usize,
    length: usize,
    /// `None` while the count is being read. Up to 1 MiB, it grows with the bytes that come, not with the count.
    body: Option<Vec<u8>>,
}

impl Decoder {
    /// Takes bytes from the front of `input` until a record is whole or there are no more.
    /// After an error the stream cannot be followed further.
    pub fn decode(&mut self, input: &mut &[u8]) -> Result<Option<Vec<u8>>> {
        while let Some((&byte, rest)) = input.split_first() {
            let Some(body) = &mut self.body else {
                *input = rest;
                self.count(byte)?;
                continue;
            };
            let (part, rest) = input.split_at(input.len().min(self.length - body.len()));
            // Doubling to the end would hold the largest record twice while it is copied.
            if body.len() >= 1 << 20 {
                body.reserve_exact(self.length - body.len());
            }
            body.extend_from_slice(part);
            *input = rest;
            if body.len() == self.length {
                return Ok(std::mem::take(self).body);
            }
        }
        Ok(None)
    }

    fn count(&mut self, byte: u8) -> Result<()> {
        match byte {
            b'\n' if self.length > 0 => self.body = Some(Vec::new()),
            b'0'..=b'9' if self.digits < MAX_DIGITS => {
                self.digits += 1;
                let length = self.length * 10 + usize::from(byte - b'0');
                if length > MAX_RECORD_BYTES {
                    return Err(Error::new(format!("an event is larger than the limit of {MAX_RECORD_BYTES} bytes")));
                }
                self.length = length;
            }
            _ => return Err(Error::new("the event stream is not RecordIO")),
        }
        Ok(())
    }
}

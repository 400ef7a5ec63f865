//! Decompresses a stream by its first bytes, since media types are often wrong and archives have none.

use std::io::{self, BufRead, BufReader, Read};

use ruzstd::decoding::errors::{FrameDecoderError, ReadFrameHeaderError};
use ruzstd::decoding::{BlockDecodingStrategy, FrameDecoder};

use super::stream::{BUFFER_BYTES, skip};
use crate::sys::{Error, Result};

/// The decoder keeps a whole window in memory. Image builders use 8 MiB, and at most 32 MiB.
const MAX_ZSTD_WINDOW: u64 = 32 << 20;

/// The stream's plain bytes, and whether it was compressed.
pub fn decompress<'a>(source: &'a mut dyn Read) -> Result<(Box<dyn Read + 'a>, bool)> {
    let mut magic = Vec::new();
    source.take(10).read_to_end(&mut magic)?;
    let whole: Box<dyn Read + 'a> = Box::new(io::Cursor::new(magic.clone()).chain(source));
    let source = BufReader::with_capacity(BUFFER_BYTES, whole);
    let unsupported = |name: &str| {
        Err(Error::new(format!("it is compressed with {name}, and only gzip and zstd are supported"))
            .remedy("Decompress it first."))
    };
    match magic.as_slice() {
        [0x1f, 0x8b, 8, ..] => Ok((Box::new(Gzip(Some(flate2::bufread::GzDecoder::new(source)))), true)),
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
            let mut frame = FrameDecoder::new();
            frame.set_max_window_size(MAX_ZSTD_WINDOW);
            Ok((Box::new(Zstd { source, frame, in_frame: false }), true))
        }
        [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => unsupported("xz"),
        [b'B', b'Z', b'h', _, b'1', b'A', b'Y', b'&', b'S', b'Y'] => unsupported("bzip2"),
        _ => Ok((Box::new(source), false)),
    }
}

type Source<'a> = BufReader<Box<dyn Read + 'a>>;

/// Reads member after member, and allows the zeros that `tar` pads a pipe with.
struct Gzip<'a>(Option<flate2::bufread::GzDecoder<Source<'a>>>);

impl Read for Gzip<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while let Some(member) = &mut self.0 {
            let amount = member.read(buffer)?;
            if amount > 0 || buffer.is_empty() {
                return Ok(amount);
            }
            let more = member.get_mut().fill_buf()?.first().is_some_and(|byte| *byte != 0);
            self.0 = self.0.take().filter(|_| more).map(|ended| flate2::bufread::GzDecoder::new(ended.into_inner()));
        }
        Ok(0)
    }
}

/// Reads frame after frame, passing over the skippable ones that hold tables of contents.
struct Zstd<'a> {
    source: Source<'a>,
    frame: FrameDecoder,
    in_frame: bool,
}

impl Read for Zstd<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            if self.in_frame && self.frame.can_collect() > 0 {
                return self.frame.read(buffer);
            }
            if self.in_frame && !self.frame.is_finished() {
                self.frame.decode_blocks(&mut self.source, BlockDecodingStrategy::UptoBlocks(1)).map_err(damaged)?;
                continue;
            }
            self.in_frame = false;
            if self.source.fill_buf()?.is_empty() {
                return Ok(0);
            }
            match self.frame.reset(&mut self.source) {
                Ok(()) => self.in_frame = true,
                Err(FrameDecoderError::ReadFrameHeaderError(ReadFrameHeaderError::SkipFrame { length, .. })) => {
                    skip(&mut self.source, length.into())?;
                }
                Err(error) => return Err(damaged(error)),
            }
        }
    }
}

fn damaged(error: FrameDecoderError) -> io::Error {
    io::Error::other(match error {
        FrameDecoderError::WindowSizeTooBig { .. } => "its zstd window is larger than the limit of 32 MiB",
        // The decoder's own messages would add tens of kilobytes to the binary.
        _ => "its zstd data is damaged or cut short",
    })
}

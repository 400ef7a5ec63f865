//! The server's half of SPDY/3.1 framing, as far as Kubernetes uses it. No I/O.
//!
//! There is no flow control: Kubernetes' peer never widens a window, and relies on TCP.

use flate2::{Decompress, FlushDecompress};

use super::{Broken, Event};
use crate::server::wire::take;

const SYN_STREAM: u16 = 1;
const SYN_REPLY: u16 = 2;
const RST_STREAM: u16 = 3;
const PING: u16 = 6;
const GOAWAY: u16 = 7;
const HEADERS: u16 = 8;
const FIN: u8 = 1;

/// For a control frame, and for its headers once inflated.
const MAX_CONTROL_BYTES: usize = 8 << 10;

/// The zlib header of a stream that uses the protocol's dictionary, with that dictionary's checksum.
const ZLIB_HEADER: [u8; 6] = [0x78, 0xbb, 0xe3, 0xc6, 0xa7, 0xc2];

/// The protocol's dictionary is these words, each after its length in four bytes, and then the text.
const DICTIONARY_WORDS: &str = "options,head,post,put,delete,trace,accept,accept-charset,accept-encoding,\
accept-language,accept-ranges,age,allow,authorization,cache-control,connection,content-base,content-encoding,\
content-language,content-length,content-location,content-md5,content-range,content-type,date,etag,expect,expires,\
from,host,if-match,if-modified-since,if-none-match,if-range,if-unmodified-since,last-modified,location,max-forwards,\
pragma,proxy-authenticate,proxy-authorization,range,referer,retry-after,server,te,trailer,transfer-encoding,upgrade,\
user-agent,vary,via,warning,www-authenticate,method,get,status,200 OK,version,HTTP/1.1,url,public,set-cookie,\
keep-alive,origin";
const DICTIONARY_TEXT: &str = "100101201202205206300302303304305306307402405406407408409410411412413414415416417\
502504505203 Non-Authoritative Information204 No Content301 Moved Permanently400 Bad Request401 Unauthorized\
403 Forbidden404 Not Found500 Internal Server Error501 Not Implemented503 Service UnavailableJan Feb Mar Apr May \
Jun Jul Aug Sept Oct Nov Dec 00:00:00 Mon, Tue, Wed, Thu, Fri, Sat, Sun, GMTchunked,text/html,image/png,image/jpg,\
image/gif,application/xml,application/xhtml+xml,text/plain,text/javascript,publicprivatemax-age=gzip,deflate,sdch\
charset=utf-8charset=iso-8859-1,utf-,*,enq=0.";

#[derive(Debug, PartialEq, Eq)]
pub enum Frame {
    Event(Event),
    Ping(u32),
    GoAway,
    Ignored,
}

#[derive(Default)]
pub struct Codec {
    /// The stream of the data frame being read, and how much of it is still to come.
    data: (u32, usize),
    /// That stream ends once the frame has been read.
    ends: bool,
    /// All of the peer's header blocks are one zlib stream.
    inflater: Option<Decompress>,
    replied: bool,
}

impl Codec {
    /// Consumes the next frame, or piece of a data frame, from `input`, if it is there.
    pub fn decode(&mut self, input: &mut Vec<u8>) -> Result<Option<Frame>, Broken> {
        let (stream, left) = self.data;
        if left > 0 {
            let bytes = take(input, left);
            self.data.1 -= bytes.len();
            return Ok((!bytes.is_empty()).then_some(Frame::Event(Event::Data(stream, bytes))));
        }
        if std::mem::take(&mut self.ends) {
            return Ok(Some(Frame::Event(Event::End(stream))));
        }
        let Some(&[a, b, c, d, flags, high, middle, low]) = input.first_chunk() else { return Ok(None) };
        let length = usize::from(high) << 16 | usize::from(middle) << 8 | usize::from(low);
        if a & 0x80 == 0 {
            input.drain(..8);
            (self.data, self.ends) = ((u32::from_be_bytes([a, b, c, d]), length), flags & FIN != 0);
            return Ok(Some(Frame::Ignored));
        }
        if [a, b] != [0x80, 3] || length > MAX_CONTROL_BYTES {
            return Err(Broken("a SPDY control frame is too long or not of version 3"));
        }
        if input.len() < 8 + length {
            return Ok(None);
        }
        let frame = take(input, 8 + length);
        self.control(u16::from_be_bytes([c, d]), flags, frame.get(8..).unwrap_or_default()).map(Some)
    }

    fn control(&mut self, kind: u16, flags: u8, payload: &[u8]) -> Result<Frame, Broken> {
        let short = Broken("a SPDY control frame is cut short");
        let (&number, rest) = payload.split_first_chunk().ok_or(short)?;
        let number = u32::from_be_bytes(number);
        let stream = number & 0x7fff_ffff;
        if matches!(kind, SYN_STREAM | HEADERS) {
            (self.data, self.ends) = ((stream, 0), flags & FIN != 0);
        }
        Ok(match kind {
            SYN_STREAM => Frame::Event(Event::Open(stream, self.headers(rest.get(6..).ok_or(short)?)?)),
            // Of no use, but later blocks may refer back to this one.
            SYN_REPLY | HEADERS => self.headers(rest).map(|_| Frame::Ignored)?,
            RST_STREAM => Frame::Event(Event::Reset(stream)),
            // Even numbers are the echoes of our own.
            PING if number % 2 == 1 => Frame::Ping(number),
            GOAWAY => Frame::GoAway,
            _ => Frame::Ignored,
        })
    }

    fn headers(&mut self, mut block: &[u8]) -> Result<Vec<(String, String)>, Broken> {
        let broken = Broken("a block of SPDY headers is damaged or too long");
        if self.inflater.is_none() {
            let has_dictionary = block.get(1).is_some_and(|flags| flags & 0x20 != 0);
            block = block.get(if has_dictionary { ZLIB_HEADER.len() } else { 2 }..).ok_or(broken)?;
        }
        // This inflater takes no dictionary, but having inflated one leaves it in the same state.
        let inflater = self.inflater.get_or_insert_with(|| {
            let mut inflater = Decompress::new(false);
            inflate(&mut inflater, &stored(&dictionary()));
            inflater
        });
        inflate(inflater, block).and_then(|plain| read_pairs(&plain)).ok_or(broken)
    }

    /// Accepts a stream. Replies must be sent in the order in which they were made.
    pub fn reply(&mut self, stream: u32) -> Vec<u8> {
        let start: &[u8] = if std::mem::replace(&mut self.replied, true) { &[] } else { &ZLIB_HEADER };
        // Zero headers need no compressor. The empty block is zlib's mark for a flush.
        control(SYN_REPLY, &[&stream.to_be_bytes(), start, &stored(&[0; 4]), &stored(&[])].concat())
    }
}

fn inflate(inflater: &mut Decompress, block: &[u8]) -> Option<Vec<u8>> {
    let (mut plain, before) = (vec![0; MAX_CONTROL_BYTES], inflater.total_out());
    inflater.decompress(block, &mut plain, FlushDecompress::Sync).ok()?;
    plain.truncate(usize::try_from(inflater.total_out() - before).ok()?);
    (plain.len() < MAX_CONTROL_BYTES).then_some(plain)
}

fn read_pairs(mut plain: &[u8]) -> Option<Vec<(String, String)>> {
    fn number(plain: &mut &[u8]) -> Option<usize> {
        usize::try_from(u32::from_be_bytes(plain.split_off(..4)?.try_into().ok()?)).ok()
    }
    let (count, mut pairs) = (number(&mut plain)?, Vec::new());
    let mut text = || {
        let length = number(&mut plain)?;
        String::from_utf8(plain.split_off(..length)?.to_vec()).ok()
    };
    for _ in 0..count {
        pairs.push((text()?, text()?));
    }
    Some(pairs)
}

fn dictionary() -> Vec<u8> {
    let mut bytes = Vec::new();
    for word in DICTIONARY_WORDS.split(',') {
        bytes.extend_from_slice(&(word.len() as u64).to_be_bytes()[4..]);
        bytes.extend_from_slice(word.as_bytes());
    }
    bytes.extend_from_slice(DICTIONARY_TEXT.as_bytes());
    bytes
}

/// A deflate block that holds up to 65,535 bytes as they are.
fn stored(bytes: &[u8]) -> Vec<u8> {
    let [low, high, ..] = bytes.len().to_le_bytes();
    [&[0, low, high, !low, !high], bytes].concat()
}

fn frame(start: [u8; 4], flags: u8, payload: &[u8]) -> Vec<u8> {
    let [.., high, middle, low] = payload.len().to_be_bytes();
    [&start, &[flags, high, middle, low], payload].concat()
}

fn control(kind: u16, payload: &[u8]) -> Vec<u8> {
    let [high, low] = kind.to_be_bytes();
    frame([0x80, 3, high, low], 0, payload)
}

/// `bytes` must be shorter than 16 MiB.
pub fn data(stream: u32, bytes: &[u8]) -> Vec<u8> {
    frame(stream.to_be_bytes(), 0, bytes)
}

pub fn end(stream: u32) -> Vec<u8> {
    frame(stream.to_be_bytes(), FIN, &[])
}

pub fn refuse(stream: u32) -> Vec<u8> {
    const REFUSED_STREAM: u32 = 3;
    control(RST_STREAM, &[stream.to_be_bytes(), REFUSED_STREAM.to_be_bytes()].concat())
}

pub fn ping(number: u32) -> Vec<u8> {
    control(PING, &number.to_be_bytes())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Two header blocks from one zlib stream with the dictionary, made by zlib itself.
    const BLOCKS: [&[u8]; 2] = [
        b"\x78\xf9\xe3\xc6\xa7\xc2\x02\xa6\x23\x46\x70\x3a\x2b\x29\x4a\x4d\xcc\x85\x16\x25\xac\xa9\xa0\x80\
          \x06\x00\x00\x00\xff\xff",
        b"\xc2\x2a\x85\x51\xc6\x01\x00\x00\x00\xff\xff",
    ];

    fn open(stream: u8, block: &[u8]) -> Vec<u8> {
        control(SYN_STREAM, &[&[0, 0, 0, stream, 0, 0, 0, 0, 0, 0], block].concat())
    }

    fn conversation() -> Vec<u8> {
        [open(1, BLOCKS[0]), ping(2), ping(7), open(3, BLOCKS[1]), frame([0, 0, 0, 3], FIN, b"x"), refuse(1)].concat()
    }

    fn decode_all(bytes: &[u8], step: usize) -> Result<Vec<Frame>, Broken> {
        let (mut codec, mut input, mut frames) = (Codec::default(), Vec::new(), Vec::new());
        for piece in bytes.chunks(step) {
            input.extend_from_slice(piece);
            while let Some(frame) = codec.decode(&mut input)? {
                frames.extend(Some(frame).filter(|frame| *frame != Frame::Ignored));
            }
        }
        Ok(frames)
    }

    #[test]
    fn the_dictionary_has_the_checksum_that_the_protocol_gives() {
        let (low, high) = dictionary().iter().fold((1, 0), |(low, high), &byte| {
            let low = (low + u32::from(byte)) % 65_521;
            (low, (high + low) % 65_521)
        });
        assert_eq!((high << 16 | low).to_be_bytes(), ZLIB_HEADER[2..]);
    }

    #[test]
    fn a_conversation_reads_the_same_however_it_is_cut() {
        let opened = |stream, kind: &str| Frame::Event(Event::Open(stream, vec![("streamtype".into(), kind.into())]));
        for step in 1..100 {
            let want = [
                opened(1, "error"),
                Frame::Ping(7),
                opened(3, "content-encoding"),
                Frame::Event(Event::Data(3, b"x".into())),
                Frame::Event(Event::End(3)),
                Frame::Event(Event::Reset(1)),
            ];
            assert_eq!(decode_all(&conversation(), step).unwrap(), want);
        }
    }

    #[test]
    fn replies_are_one_zlib_stream() {
        let (mut writer, mut reader) = (Codec::default(), Codec::default());
        for stream in [1, 3, 5] {
            assert_eq!(reader.headers(&writer.reply(stream)[12..]), Ok(Vec::new()));
        }
    }

    #[test]
    fn oversized_and_damaged_frames_are_errors() {
        let mut zeros = Vec::with_capacity(4096);
        let mut deflater = flate2::Compress::new(flate2::Compression::best(), true);
        deflater.compress_vec(&[0; 1 << 16], &mut zeros, flate2::FlushCompress::Sync).unwrap();
        assert!(decode_all(&open(1, &zeros), 99).is_err());
        assert!(decode_all(&[0x80, 3, 0, 1, 0, 255, 255, 255], 99).is_err());

        let mut random = fastrand::Rng::with_seed(1);
        let refused = (0..2000).filter(|_| {
            let mut bytes = conversation();
            let at = random.usize(..bytes.len());
            bytes[at] = random.u8(..);
            decode_all(&bytes, 99).is_err()
        });
        assert!(refused.count() > 0);
    }
}

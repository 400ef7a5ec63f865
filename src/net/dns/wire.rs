//! Reads and writes DNS messages. No I/O.

use std::net::Ipv4Addr;

pub const A: u16 = 1;
pub const CNAME: u16 = 5;
pub const SOA: u16 = 6;
const PTR: u16 = 12;
const TXT: u16 = 16;
pub const AAAA: u16 = 28;
const SRV: u16 = 33;
const OPT: u16 = 41;
pub const ANY: u16 = 255;
pub const INTERNET: u16 = 1;

const HEADER_BYTES: usize = 12;
const MAX_NAME_BYTES: usize = 255;
const PLAIN_UDP_BYTES: u16 = 512;
/// What fits any path without fragments.
pub const MAX_UDP_BYTES: u16 = 1232;
const TTL_SECONDS: u32 = 5;
const RESPONSE: u16 = 0x8000;
const OPCODE: u16 = 0x7800;
const AUTHORITATIVE: u16 = 0x0400;
const TRUNCATED: u16 = 0x0200;
const RECURSION_DESIRED: u16 = 0x0100;
const RECURSION_AVAILABLE: u16 = 0x0080;
/// A name that points at the question's.
const QUESTION_NAME: [u8; 2] = [0xc0, 12];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Code {
    Success = 0,
    Malformed = 1,
    Failure = 2,
    NoSuchName = 3,
    NotImplemented = 4,
    Refused = 5,
    BadVersion = 16,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Data {
    Address(Ipv4Addr),
    Alias(String),
    Pointer(String),
    /// A port, and the name of its host.
    Service(u16, String),
    Text(&'static str),
    /// The start of the zone with the record's name.
    Authority,
    /// A type and its bytes, which hold no name.
    Raw(u16, Vec<u8>),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Record {
    /// In lower case, with no final dot.
    pub name: String,
    pub data: Data,
}

#[derive(Debug, Default)]
pub struct Query<'a> {
    id: u16,
    flags: u16,
    /// As it was sent.
    question: &'a [u8],
    /// In lower case, with `?` for each byte that no name of ours has.
    pub name: String,
    pub kind: u16,
    pub class: u16,
    /// With EDNS: where the message gives the size of datagram that its sender takes, and that size.
    edns: Option<(usize, u16)>,
    /// Why it cannot be answered.
    pub fault: Option<Code>,
}

/// `None` for what deserves no answer at all.
pub fn parse(message: &[u8]) -> Option<Query<'_>> {
    let (id, flags) = (word(message, 0)?, word(message, 2)?);
    let mut query = Query { id, flags, ..Query::default() };
    let read = query.read(message);
    if flags & OPCODE != 0 {
        query.fault = Some(Code::NotImplemented);
    } else if read.is_none() {
        query.fault = Some(Code::Malformed);
    }
    (message.len() >= HEADER_BYTES && flags & RESPONSE == 0).then_some(query)
}

impl<'a> Query<'a> {
    fn read(&mut self, message: &'a [u8]) -> Option<()> {
        let mut at = HEADER_BYTES;
        word(message, 4).filter(|questions| *questions == 1)?;
        while let length @ 1.. = usize::from(*message.get(at)?) {
            let label = message.get(at + 1..at + 1 + length).filter(|_| length < 64)?;
            self.name.extend((at > HEADER_BYTES).then_some('.'));
            self.name.extend(label.iter().map(|byte| match byte {
                b'a'..=b'z' | b'A'..=b'Z' | b'0'..=b'9' | b'-' | b'_' => char::from(byte.to_ascii_lowercase()),
                _ => '?',
            }));
            at = Some(at + 1 + length).filter(|at| at - HEADER_BYTES < MAX_NAME_BYTES)?;
        }
        (self.kind, self.class) = (word(message, at + 1)?, word(message, at + 3)?);
        at += 5;
        self.question = message.get(HEADER_BYTES..at)?;
        for _ in 0..[6, 8, 10].iter().map(|count| word(message, *count).map(u32::from)).sum::<Option<u32>>()? {
            let (fields, _) = record(message, &mut at)?;
            if word(message, fields)? == OPT {
                let earlier = self.edns.replace((fields + 2, word(message, fields + 2)?));
                earlier.is_none().then_some(())?;
                self.fault = (*message.get(fields + 5)? != 0).then_some(Code::BadVersion);
            }
        }
        Some(())
    }

    /// The most that may be sent back in a datagram.
    pub fn udp_limit(&self) -> u16 {
        self.edns.map_or(0, |(_, size)| size).clamp(PLAIN_UDP_BYTES, MAX_UDP_BYTES)
    }

    /// `message`, which this was read from, to be passed on: it asks for no more than `udp_limit`.
    pub fn for_upstream(&self, message: &[u8]) -> Vec<u8> {
        let mut message = message.to_vec();
        self.edns.inspect(|(at, _)| set_word(&mut message, *at, self.udp_limit()));
        message
    }

    /// Holds as many answers as fit within `limit` bytes, and says if there were more. With no answers, `zone` lets
    /// the client remember that.
    pub fn respond(&self, code: Code, answers: &[Record], zone: Option<&str>, limit: u16) -> Vec<u8> {
        let (code, mut counts) = (code as u16, [0_u16; 2]);
        let mut flags = RESPONSE | RECURSION_AVAILABLE | self.flags & (OPCODE | RECURSION_DESIRED) | code & 15;
        flags |= if zone.is_some() { AUTHORITATIVE } else { 0 };
        let [size_high, size_low] = MAX_UDP_BYTES.to_be_bytes();
        let edns = [0, 0, 41, size_high, size_low, u8::from(code > 15), 0, 0, 0, 0, 0];
        let edns = if self.edns.is_some() { edns.as_slice() } else { &[] };
        let mut message = [&[0; HEADER_BYTES], self.question].concat();
        let start = zone.filter(|_| answers.is_empty()).map(|zone| Record { name: zone.into(), data: Data::Authority });
        for record in answers.iter().chain(&start) {
            let before = message.len();
            if record.write(&mut message, &self.name).is_none() {
                message.truncate(before);
            } else if message.len() + edns.len() > limit.into() {
                message.truncate(before);
                flags |= TRUNCATED;
                break;
            } else {
                counts[usize::from(start.is_some())] += 1;
            }
        }
        message.extend_from_slice(edns);
        let header =
            [self.id, flags, (!self.question.is_empty()).into(), counts[0], counts[1], (!edns.is_empty()).into()];
        (0..).step_by(2).zip(header).for_each(|(at, value)| set_word(&mut message, at, value));
        message
    }

    /// Says only that the answer does not fit.
    pub fn too_long(&self) -> Vec<u8> {
        let mut message = self.respond(Code::Success, &[], None, PLAIN_UDP_BYTES);
        let flags = word(&message, 2).unwrap_or(0);
        set_word(&mut message, 2, flags | TRUNCATED);
        message
    }
}

impl Data {
    pub fn kind(&self) -> u16 {
        match self {
            Self::Address(_) => A,
            Self::Alias(_) => CNAME,
            Self::Pointer(_) => PTR,
            Self::Service(..) => SRV,
            Self::Text(_) => TXT,
            Self::Authority => SOA,
            Self::Raw(kind, _) => *kind,
        }
    }
}

impl Record {
    /// `None` if it has a name that DNS cannot hold.
    fn write(&self, out: &mut Vec<u8>, asked: &str) -> Option<()> {
        if self.name == asked {
            out.extend(QUESTION_NAME);
        } else {
            write_name(out, &self.name)?;
        }
        out.extend([self.data.kind(), INTERNET].map(u16::to_be_bytes).concat());
        out.extend(TTL_SECONDS.to_be_bytes());
        out.extend([0; 2]);
        let start = out.len();
        match &self.data {
            Data::Address(ip) => out.extend(ip.octets()),
            Data::Alias(name) | Data::Pointer(name) => write_name(out, name)?,
            Data::Service(port, host) => {
                let (priority, weight) = (0, 100);
                out.extend([priority, weight, *port].map(u16::to_be_bytes).concat());
                write_name(out, host)?;
            }
            Data::Text(text) => out.extend([&[u8::try_from(text.len()).ok()?], text.as_bytes()].concat()),
            Data::Authority => {
                write_name(out, &format!("ns.dns.{}", self.name))?;
                write_name(out, &format!("hostmaster.{}", self.name))?;
                let (serial, refresh, retry, expire) = (1, 7200, 1800, 86_400);
                out.extend([serial, refresh, retry, expire, TTL_SECONDS].map(u32::to_be_bytes).concat());
            }
            Data::Raw(_, bytes) => out.extend_from_slice(bytes),
        }
        let length = u16::try_from(out.len() - start).ok()?;
        set_word(out, start - 2, length);
        Some(())
    }
}

fn write_name(out: &mut Vec<u8>, name: &str) -> Option<()> {
    for label in name.split('.') {
        out.push(u8::try_from(label.len()).ok().filter(|length| (1..64).contains(length))?);
        out.extend_from_slice(label.as_bytes());
    }
    out.push(0);
    (name.len() + 2 <= MAX_NAME_BYTES).then_some(())
}

/// A query of our own, with the id zero.
pub fn question(name: &str, kind: u16) -> Option<Vec<u8>> {
    let mut message = [0, RECURSION_DESIRED, 1, 0, 0, 0].map(u16::to_be_bytes).concat();
    write_name(&mut message, name)?;
    message.extend([kind, INTERNET].map(u16::to_be_bytes).concat());
    Some(message)
}

/// Whether `response` has the id and the question of `query`. A server may leave the question out of an error.
pub fn answers(response: &[u8], query: &[u8]) -> bool {
    let question = parse(query).map_or(&[][..], |query| query.question);
    let repeated = response.get(HEADER_BYTES..HEADER_BYTES + question.len());
    let is_error = word(response, 4) == Some(0) && !matches!(code(response), Code::Success | Code::NoSuchName);
    word(response, 0) == word(query, 0)
        && word(response, 2).is_some_and(|flags| flags & RESPONSE != 0)
        && (is_error || repeated.is_some_and(|repeated| repeated.eq_ignore_ascii_case(question)))
}

/// Every error of a server but a missing name is a `Failure`.
pub fn code(response: &[u8]) -> Code {
    match word(response, 2).map(|flags| flags & 15) {
        Some(0) => Code::Success,
        Some(3) => Code::NoSuchName,
        _ => Code::Failure,
    }
}

pub fn is_truncated(response: &[u8]) -> bool {
    word(response, 2).is_some_and(|flags| flags & TRUNCATED != 0)
}

/// The answers of this type, whatever their names, up to the first damage.
pub fn answers_of(response: &[u8], kind: u16) -> Vec<Data> {
    let (mut found, mut at) = (Vec::new(), skip_name(response, HEADER_BYTES).map_or(response.len(), |end| end + 4));
    for _ in 0..word(response, 6).unwrap_or(0) {
        let Some((fields, data)) = record(response, &mut at) else { break };
        found.extend((word(response, fields) == Some(kind)).then(|| Data::Raw(kind, data.into())));
    }
    found
}

/// Steps over a record. Returns where its fixed fields start, and its data.
fn record<'a>(message: &'a [u8], at: &mut usize) -> Option<(usize, &'a [u8])> {
    let fields = skip_name(message, *at)?;
    *at = fields + 10 + usize::from(word(message, fields + 8)?);
    Some((fields, message.get(fields + 10..*at)?))
}

/// Follows no pointer, so no message can make it loop.
fn skip_name(message: &[u8], mut at: usize) -> Option<usize> {
    loop {
        match *message.get(at)? {
            0 => return Some(at + 1),
            0xc0.. => return Some(at + 2),
            length @ ..64 => at += 1 + usize::from(length),
            _ => return None,
        }
    }
}

pub fn word(message: &[u8], at: usize) -> Option<u16> {
    message.get(at..)?.first_chunk().copied().map(u16::from_be_bytes)
}

pub fn set_word(message: &mut [u8], at: usize, value: u16) {
    if let Some(bytes) = message.get_mut(at..at + 2) {
        bytes.copy_from_slice(&value.to_be_bytes());
    }
}

//! As much of HPACK (RFC 7541) as one gRPC call on a new connection needs.

/// The printable part of the canonical Huffman code: its symbols in order, by code length from 5 bits up.
const SYMBOLS: [&[u8]; 15] = [
    b"012aceiost",
    b" %-./3456789=A_bdfghlmnpru",
    b":BCDEFGHIJKLMNOPQRSTUVWYjkqvwxyz",
    b"&*,;XZ",
    b"",
    b"!\"()?",
    b"'+|",
    b"#>",
    b"\0$@[]~",
    b"^}",
    b"<`{",
    b"",
    b"",
    b"",
    b"\\",
];

/// Appends a header as plain text that no table remembers.
pub fn encode(block: &mut Vec<u8>, name: &str, value: &str) {
    block.push(0);
    for text in [name, value] {
        match u8::try_from(text.len()) {
            Ok(short @ ..127) => block.push(short),
            _ => {
                block.push(127);
                varint(block, text.len() - 127);
            }
        }
        block.extend_from_slice(text.as_bytes());
    }
}

/// Seven bits a byte, lowest first, as in protobuf too.
pub fn varint(out: &mut Vec<u8>, mut value: usize) {
    while value > 127 {
        out.push(value.to_le_bytes()[0] | 128);
        value >>= 7;
    }
    out.push(value.to_le_bytes()[0]);
}

/// The headers whose names are spelt out. gRPC's own are in no table at their first use, so they are among them.
pub fn decode(mut block: &[u8]) -> Option<Vec<(String, String)>> {
    let mut headers = Vec::new();
    while let Some(&first) = block.first() {
        let (mask, has_value) = match first {
            0x80.. => (0x7f, false),
            0x40.. => (0x3f, true),
            0x20.. => (0x1f, false),
            _ => (0x0f, true),
        };
        match (integer(&mut block, mask)?, has_value) {
            (0, true) => headers.push((string(&mut block)?, string(&mut block)?)),
            (_, true) => drop(string(&mut block)?),
            (_, false) => {}
        }
    }
    Some(headers)
}

fn integer(block: &mut &[u8], mask: u8) -> Option<usize> {
    let mut value = usize::from(block.split_off_first()? & mask);
    if value < usize::from(mask) {
        return Some(value);
    }
    for shift in [0, 7, 14, 21] {
        let byte = block.split_off_first()?;
        value += usize::from(byte & 127) << shift;
        if byte & 128 == 0 {
            return Some(value);
        }
    }
    None
}

fn string(block: &mut &[u8]) -> Option<String> {
    let coded = block.first()? & 128 != 0;
    let length = integer(block, 0x7f)?;
    let bytes = block.split_off(..length)?;
    Some(if coded { huffman(bytes) } else { String::from_utf8_lossy(bytes).into_owned() })
}

/// Stops at the first symbol that is not printable ASCII, which gRPC never sends.
fn huffman(bytes: &[u8]) -> String {
    let mut text = String::new();
    // `rank` is the code read so far, less the first code of its length.
    let (mut rank, mut length) = (0, 0usize);
    for bit in bytes.iter().flat_map(|byte| (0..8).rev().map(move |at| usize::from(byte >> at & 1))) {
        (rank, length) = (rank * 2 + bit, length + 1);
        let Some(row) = length.checked_sub(5) else { continue };
        let Some(symbols) = SYMBOLS.get(row) else { break };
        match symbols.get(rank) {
            Some(&symbol) => {
                text.push(char::from(symbol));
                (rank, length) = (0, 0);
            }
            None => rank -= symbols.len(),
        }
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    fn bytes(hex: &str) -> Vec<u8> {
        (0..hex.len()).step_by(2).map(|at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap()).collect()
    }

    #[test]
    fn reads_the_examples_of_the_rfc() {
        assert_eq!(huffman(&bytes("f1e3c2e5f23a6ba0ab90f4ff")), "www.example.com");
        assert_eq!(huffman(&bytes("d07abe941054d444a8200595040b8166e082a62d1bff")), "Mon, 21 Oct 2013 20:13:21 GMT");
        let request = bytes("828785bf408825a849e95ba97d7f8925a849e95bb8e8b4bf");
        assert_eq!(decode(&request).unwrap(), [("custom-key".into(), "custom-value".into())]);
    }

    #[test]
    fn what_is_encoded_decodes_and_noise_does_no_harm() {
        let mut random = fastrand::Rng::with_seed(1);
        for length in 0..400 {
            let (mut block, value) = (Vec::new(), "v".repeat(length));
            encode(&mut block, "name", &value);
            assert_eq!(decode(&block).unwrap(), [("name".into(), value)]);
            assert_eq!(decode(&block[..block.len() - 1]), None);
            random.fill(&mut block);
            decode(&block);
        }
    }
}

//! Takes a request apart by field number, as `RequestEnvelope` in `proto/envelope.proto` does, but without making a
//! Python object for each tensor. It reads no further into any field.

const ID: u64 = 3;
const PARAMETER: u64 = 4;
const TENSOR: u64 = 7;
const LENGTH_DELIMITED: u64 = 2;
/// Bounds the lists below, which are larger than the fields that they describe.
const MAX_FIELDS: usize = 1 << 14;

#[derive(Debug, Default, PartialEq)]
pub struct Envelope<'a> {
    /// All the other fields, which are the same for every request of one layout.
    pub header: Vec<u8>,
    pub id: &'a str,
    pub parameters: Vec<&'a [u8]>,
    pub tensors: Vec<&'a [u8]>,
}

/// `None` for anything out of the ordinary, which is left to the protobuf library to read or to refuse.
pub fn split(mut message: &[u8]) -> Option<Envelope<'_>> {
    let mut envelope = Envelope::default();
    for _ in 0..MAX_FIELDS {
        if message.is_empty() {
            return Some(envelope);
        }
        let field = message;
        let (tag, length) = (varint(&mut message)?, varint(&mut message)?);
        if tag & 7 != LENGTH_DELIMITED {
            return None;
        }
        let value;
        (value, message) = message.split_at_checked(length.try_into().ok()?)?;
        match tag >> 3 {
            ID => envelope.id = std::str::from_utf8(value).ok()?,
            PARAMETER => envelope.parameters.push(value),
            TENSOR => envelope.tensors.push(value),
            _ => envelope.header.extend_from_slice(&field[..field.len() - message.len()]),
        }
    }
    None
}

/// Of up to five bytes, which is enough for any tag or length.
fn varint(bytes: &mut &[u8]) -> Option<u64> {
    let end = bytes.iter().take(5).position(|byte| byte & 0x80 == 0)?;
    let digits;
    (digits, *bytes) = bytes.split_at(end + 1);
    Some(digits.iter().rev().fold(0, |value, byte| value << 7 | u64::from(byte & 0x7f)))
}

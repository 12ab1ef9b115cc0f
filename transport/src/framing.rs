//! gRPC's messages: a byte that says whether the rest is compressed, a 32-bit length, and that many bytes.

use std::io::{Read, Write};

use bytes::{Buf, Bytes, BytesMut};
use flate2::Compression;
use flate2::read::{MultiGzDecoder, ZlibDecoder};
use flate2::write::{GzEncoder, ZlibEncoder};

use crate::context::Problem;

const PREFIX_BYTES: usize = 5;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Encoding {
    Identity,
    Gzip,
    Deflate,
}

impl Encoding {
    pub fn named(name: &[u8]) -> Option<Self> {
        [Self::Identity, Self::Gzip, Self::Deflate].into_iter().find(|one| one.name().as_bytes() == name.trim_ascii())
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Identity => "identity",
            Self::Gzip => "gzip",
            Self::Deflate => "deflate",
        }
    }
}

/// Cuts a call's bytes into messages. It holds only what has arrived, whatever length a prefix promises.
pub struct Decoder {
    buffer: BytesMut,
    /// `None` if the caller named one that we do not know.
    encoding: Option<Encoding>,
    max_bytes: usize,
}

impl Decoder {
    pub fn new(encoding: Option<Encoding>, max_bytes: usize) -> Self {
        Self { buffer: BytesMut::new(), encoding, max_bytes }
    }

    pub fn push(&mut self, data: &[u8]) {
        self.buffer.extend_from_slice(data);
    }

    pub fn buffered(&self) -> usize {
        self.buffer.len()
    }

    pub fn clear(&mut self) {
        self.buffer = BytesMut::new();
    }

    pub fn next_is_compressed(&self) -> bool {
        self.buffer.first() == Some(&1)
    }

    /// The next message, decompressed, if all of it is there.
    pub fn take(&mut self) -> Result<Option<Bytes>, Problem> {
        let Some(&[compressed, ref length @ ..]) = self.buffer.first_chunk::<PREFIX_BYTES>() else {
            return Ok(None);
        };
        let length = u32::from_be_bytes(*length) as usize;
        if compressed > 1 {
            return Err(Problem::Malformed);
        }
        if length > self.max_bytes {
            return Err(Problem::TooLarge);
        }
        if self.buffer.len() - PREFIX_BYTES < length {
            return Ok(None);
        }
        self.buffer.advance(PREFIX_BYTES);
        let message = self.buffer.split_to(length).freeze();
        if self.buffer.len() < length {
            self.buffer = BytesMut::from(&self.buffer[..]); // or a few bytes would keep a large allocation alive
        }
        match (compressed, self.encoding) {
            (0, _) => Ok(Some(message)),
            (_, None) => Err(Problem::UnknownEncoding),
            (_, Some(Encoding::Identity)) => Err(Problem::Malformed),
            (_, Some(Encoding::Gzip)) => self.inflate(MultiGzDecoder::new(&message[..])).map(Some),
            (_, Some(Encoding::Deflate)) => self.inflate(ZlibDecoder::new(&message[..])).map(Some),
        }
    }

    fn inflate(&self, reader: impl Read) -> Result<Bytes, Problem> {
        let mut message = Vec::new();
        match reader.take(self.max_bytes as u64 + 1).read_to_end(&mut message) {
            Ok(length) if length <= self.max_bytes => Ok(message.into()),
            Ok(_) => Err(Problem::TooLarge),
            Err(_) => Err(Problem::Malformed),
        }
    }
}

/// The messages, each behind its prefix. `None` if one is too long for a prefix.
pub fn encode(messages: &[&[u8]], encoding: Encoding) -> Option<Vec<u8>> {
    let mut framed = Vec::with_capacity(messages.iter().map(|message| PREFIX_BYTES + message.len()).sum());
    for message in messages {
        framed.extend_from_slice(&[u8::from(encoding != Encoding::Identity), 0, 0, 0, 0]);
        let start = framed.len();
        // An encoder writes its last bytes when it is dropped.
        let written = match encoding {
            Encoding::Identity => framed.write_all(message),
            Encoding::Gzip => GzEncoder::new(&mut framed, Compression::fast()).write_all(message),
            Encoding::Deflate => ZlibEncoder::new(&mut framed, Compression::fast()).write_all(message),
        };
        written.ok()?;
        let length = u32::try_from(framed.len() - start).ok()?;
        framed[start - 4..start].copy_from_slice(&length.to_be_bytes());
    }
    Some(framed)
}

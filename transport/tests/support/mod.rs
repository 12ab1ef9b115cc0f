//! A caller that writes HTTP/2 frames by hand, so that it can also write wrong ones.

#![allow(dead_code)] // each test program uses a part

pub mod exercise;

use std::time::Duration;

use freshrank_transport::context::{Context, Event, Method, Settings};
use freshrank_transport::framing::{self, Encoding};
use freshrank_transport::pipe::Pipe;
use freshrank_transport::session::Session;

pub const DATA: u8 = 0;
pub const HEADERS: u8 = 1;
pub const RST_STREAM: u8 = 3;
pub const SETTINGS: u8 = 4;
pub const GOAWAY: u8 = 7;
pub const WINDOW_UPDATE: u8 = 8;
pub const END_STREAM: u8 = 1;
pub const END_HEADERS: u8 = 4;

pub const UNARY: &str = "/test/Unary";
pub const STREAM: &str = "/test/Stream";
pub const MAX_MESSAGE_BYTES: usize = 10_000;
pub const TIMEOUT: Duration = Duration::from_secs(60);

pub fn settings() -> Settings {
    let method = |path: &str, streaming| Method { path: path.into(), streaming, max_message_bytes: MAX_MESSAGE_BYTES };
    Settings {
        methods: vec![method(UNARY, false), method(STREAM, true)],
        compression: Encoding::Gzip,
        max_connections: 2,
        max_bytes_in_flight: 2 * MAX_MESSAGE_BYTES,
        transfer_timeout: TIMEOUT,
        idle_timeout: TIMEOUT,
    }
}

pub fn greeting() -> Vec<u8> {
    [b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", &frame(SETTINGS, 0, 0, &[])[..], &frame(SETTINGS, 1, 0, &[])].concat()
}

pub fn frame(kind: u8, flags: u8, stream: u32, payload: &[u8]) -> Vec<u8> {
    [&(payload.len() as u32).to_be_bytes()[1..], &[kind, flags], &stream.to_be_bytes(), payload].concat()
}

/// The frame that begins a call. Every field is an HPACK literal, of at most 126 bytes.
pub fn open(stream: u32, path: &str, extra: &[(&str, &str)]) -> Vec<u8> {
    let usual = [(":method", "POST"), (":scheme", "http"), (":path", path), ("content-type", "application/grpc")];
    let literal = |(name, value): &(&str, &str)| {
        [&[0, name.len() as u8], name.as_bytes(), &[value.len() as u8], value.as_bytes()].concat()
    };
    frame(HEADERS, END_HEADERS, stream, &Vec::from_iter(usual.iter().chain(extra).flat_map(literal)))
}

pub fn message(body: &[u8], encoding: Encoding) -> Vec<u8> {
    framing::encode(&[body], encoding).unwrap()
}

pub fn unary(stream: u32, body: &[u8]) -> Vec<u8> {
    [open(stream, UNARY, &[]), frame(DATA, END_STREAM, stream, &message(body, Encoding::Identity))].concat()
}

/// A session with no socket, whose clock moves only when it is told to.
pub struct Caller {
    pub session: Session,
    pub context: Context,
    pub pipe: Pipe,
}

impl Caller {
    pub fn new() -> Self {
        let pipe = Pipe::default();
        let mut caller = Self { session: Session::new(0, pipe.clone()), context: Context::new(settings()), pipe };
        caller.send(&greeting());
        caller.frames();
        caller
    }

    /// One poll.
    pub fn send(&mut self, bytes: &[u8]) -> Vec<Event> {
        self.pipe.buffers().incoming.extend_from_slice(bytes);
        self.context.inflated = 0;
        self.session.resume();
        self.session.advance(&mut self.context);
        std::mem::take(&mut self.context.events)
    }

    pub fn wait(&mut self, time: Duration) -> Vec<Event> {
        self.context.now += time;
        self.session.check_time(&mut self.context);
        self.send(&[])
    }

    /// The kind and stream of each frame that the session has written since the last time.
    pub fn frames(&mut self) -> Vec<(u8, u32)> {
        let written = self.pipe.buffers().outgoing.split();
        let (mut rest, mut frames) = (&written[..], Vec::new());
        while let [a, b, c, kind, _, d, e, f, g, tail @ ..] = rest {
            frames.push((*kind, u32::from_be_bytes([*d, *e, *f, *g])));
            rest = tail.get(u32::from_be_bytes([0, *a, *b, *c]) as usize..).unwrap_or_default();
        }
        frames
    }
}

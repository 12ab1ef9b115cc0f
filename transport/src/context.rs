//! What all calls of a server share: its settings, its counts, and the events that wait for the handlers.

use std::time::{Duration, Instant};

use bytes::Bytes;
use http::HeaderValue;

use crate::framing::Encoding;
use crate::meter::Meter;

/// The connection's number in the upper half, and the HTTP/2 stream's in the lower.
pub type CallId = u64;

pub struct Method {
    pub path: String,
    /// Whether the caller sends any number of messages, and not just one.
    pub streaming: bool,
    pub max_message_bytes: usize,
}

pub struct Settings {
    pub methods: Vec<Method>,
    /// For replies, if the caller accepts it.
    pub compression: Encoding,
    pub max_connections: usize,
    pub max_bytes_in_flight: usize,
    /// For a handshake, for a message to arrive, and for a reply to be read.
    pub transfer_timeout: Duration,
    pub idle_timeout: Duration,
}

/// What a call's headers say.
#[derive(Clone, Debug)]
pub struct Head {
    pub id: CallId,
    /// An index into [`Settings::methods`].
    pub method: usize,
    pub authorization: Option<HeaderValue>,
    /// The caller's `traceparent` and `tracestate`.
    pub trace: Option<[Vec<u8>; 2]>,
    pub deadline: Option<Instant>,
}

/// Why the transport reads no more of a call. The handlers choose the status and the words.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Problem {
    TooLarge,
    Malformed,
    UnknownEncoding,
    NoRequest,
    Slow,
    Busy,
    Deadline,
}

#[derive(Debug)]
pub enum Event {
    /// The one message of a call that is not streaming.
    Request(Head, Bytes),
    /// A streaming call has begun, or another whose message is not there yet and can still be refused unread.
    Opened(Head),
    Message(CallId, Bytes),
    /// A streaming caller has sent its last message.
    HalfClosed(CallId),
    /// So many more of a stream's replies have gone out.
    Sent(CallId, usize),
    /// The handlers must finish the call.
    Refused(CallId, usize, Problem),
    /// The call is over, and nothing more can be sent.
    Cancelled(CallId),
}

pub struct Context {
    pub settings: Settings,
    pub events: Vec<Event>,
    pub now: Instant,
    /// Bytes of requests that are not whole yet and of replies that are not sent yet.
    pub buffered: Meter,
    /// Bytes that the handlers hold, which count towards the same limit.
    pub held: usize,
    pub open_calls: Meter,
    /// Bytes decompressed in this poll.
    pub inflated: usize,
}

impl Context {
    pub fn new(settings: Settings) -> Self {
        Self {
            settings,
            events: Vec::new(),
            now: Instant::now(),
            buffered: Meter::default(),
            held: 0,
            open_calls: Meter::default(),
            inflated: 0,
        }
    }

    pub fn transfer_is_late(&self, began: Instant) -> bool {
        self.now - began > self.settings.transfer_timeout
    }
}

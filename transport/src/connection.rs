//! A socket and its session: moves the bytes between them, and decides when the connection has lived long enough.

use std::io::{self, ErrorKind};
use std::time::{Duration, Instant};

use crate::context::Context;
use crate::pipe::{self, Pipe};
use crate::session::Session;
use crate::socket::Socket;

/// Pings find a caller that vanished with a stream open.
const PING_AFTER: Duration = Duration::from_secs(120);
const PING_TIMEOUT: Duration = Duration::from_secs(20);
/// How long a closing connection waits for calls that are on their way, and for its last replies to be read.
const LINGER: Duration = Duration::from_millis(500);

/// An error from any method means that the connection is over, and is to be dropped.
pub struct Connection {
    pub socket: Socket,
    pub session: Session,
    pipe: Pipe,
    heard_at: Instant,
    pinged: bool,
    /// When it last had a call, or else was made.
    busy_at: Instant,
    leaving_since: Option<Instant>,
    /// The caller reads nothing, so it is not read either: each request would only add to what waits to be sent.
    backed_up: bool,
    closed_for_writing: bool,
}

impl Connection {
    pub fn new(number: u32, socket: Socket, now: Instant) -> Self {
        let pipe = Pipe::default();
        Self {
            socket,
            session: Session::new(number, pipe.clone()),
            pipe,
            heard_at: now,
            pinged: false,
            busy_at: now,
            leaving_since: None,
            backed_up: false,
            closed_for_writing: false,
        }
    }

    /// Whether another poll would get further with no news from the socket.
    pub fn has_work(&self) -> bool {
        self.session.has_deferred_calls() || self.can_read()
    }

    fn can_read(&self) -> bool {
        self.socket.readable && !self.backed_up && self.pipe.buffers().incoming.len() < pipe::CAPACITY
    }

    /// Reads once only, so that one busy caller cannot keep the others waiting.
    pub fn poll(&mut self, scratch: &mut [u8], context: &mut Context) -> io::Result<()> {
        if self.can_read() && self.socket.read(scratch, &mut self.pipe.buffers().incoming)? {
            (self.heard_at, self.pinged) = (context.now, false);
        }
        self.session.resume();
        self.flush(context)
    }

    pub fn flush(&mut self, context: &mut Context) -> io::Result<()> {
        if self.session.has_calls() {
            self.busy_at = context.now;
        }
        self.backed_up = true;
        loop {
            self.session.advance(context);
            let buffers = &mut *self.pipe.buffers();
            let waiting = buffers.outgoing.len();
            let all_written = self.closed_for_writing || self.socket.write(&mut buffers.outgoing)?;
            self.backed_up &= buffers.outgoing.len() >= waiting.max(pipe::CAPACITY);
            if self.session.is_closed() {
                buffers.incoming.clear();
                // To close both ways with input unread would reset the connection, and lose the last replies.
                if all_written && !std::mem::replace(&mut self.closed_for_writing, true) {
                    self.busy_at = context.now.min(self.busy_at + LINGER);
                    self.socket.close_for_writing()?;
                }
            }
            if waiting < pipe::CAPACITY || buffers.outgoing.len() >= pipe::CAPACITY {
                return Ok(());
            }
        }
    }

    /// Applies the limits on time. A `closing` server asks every caller to leave.
    pub fn check_time(&mut self, closing: bool, context: &mut Context) -> io::Result<()> {
        self.session.check_time(context);
        self.pipe.free_unused_memory();
        if self.session.has_calls() {
            self.busy_at = context.now;
        }
        let (now, idle, silent) = (context.now, context.now - self.busy_at, context.now - self.heard_at);
        let stuck = !self.closed_for_writing && (self.session.is_greeting() || self.session.is_closed());
        if (self.closed_for_writing && idle > LINGER)
            || (stuck && context.transfer_is_late(self.busy_at))
            || (!self.session.is_greeting() && silent > PING_AFTER + PING_TIMEOUT)
        {
            return Err(ErrorKind::TimedOut.into());
        }
        if silent > PING_AFTER && !std::mem::replace(&mut self.pinged, true) {
            self.session.ping();
        }
        if closing || idle > context.settings.idle_timeout {
            let since = *self.leaving_since.get_or_insert(now);
            self.session.go_away(idle.min(now - since) > LINGER);
        }
        self.flush(context)
    }
}

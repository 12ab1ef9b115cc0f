//! The HTTP/2 side of one connection, and its calls. It touches no socket: its bytes come and go through a [`Pipe`].

use std::collections::{BTreeSet, HashMap};
use std::mem;
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{self, Poll, Wake, Waker};

use bytes::Bytes;
use h2::server::{Builder, Connection, Handshake, SendResponse};
use h2::{Ping, PingPong, Reason, RecvStream};
use http::{Method, Request, Response, StatusCode};

use crate::call::{Call, Progress};
use crate::context::{CallId, Context, Event};
use crate::headers::{self, Status};
use crate::pipe::Pipe;

/// High, so that a burst reaches the model's queue, which can say why it refuses, and does not wait in the caller.
pub const MAX_CALLS_PER_CONNECTION: u32 = 1 << 15;
pub const MAX_CALLS: usize = 1 << 16;
pub const MAX_HEADER_BYTES: u32 = 16 << 10;
/// Calls that are cancelled in the read that brings them, or that break the protocol, before the connection is closed.
pub const MAX_RESETS: usize = 1 << 12;
const MAX_FRAME_BYTES: u32 = 64 << 10;
const STREAM_WINDOW_BYTES: u32 = 2 << 20;
/// Wide open, so that a paused stream does not stall the others. What is buffered is limited for the whole server.
const CONNECTION_WINDOW_BYTES: u32 = 1 << 30;

const UNIMPLEMENTED: u16 = 12;
/// No call has this stream number, so it stands for the connection itself.
const CONNECTION: u32 = 0;

/// The streams that HTTP/2 has news for.
#[derive(Clone, Default)]
struct Woken(Arc<Mutex<Vec<u32>>>);

struct StreamWaker(Woken, u32);

impl Woken {
    fn streams(&self) -> MutexGuard<'_, Vec<u32>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn waker(&self, stream: u32) -> Waker {
        Arc::new(StreamWaker(self.clone(), stream)).into()
    }
}

impl Wake for StreamWaker {
    fn wake(self: Arc<Self>) {
        self.0.streams().push(self.1);
    }
}

enum State {
    Greeting(Box<Handshake<Pipe>>),
    Open(Box<Connection<Pipe, Bytes>>, Option<PingPong>),
    Closed,
}

pub struct Session {
    number: u32,
    state: State,
    calls: HashMap<u32, Call>,
    woken: Woken,
    waker: Waker,
    /// Calls to advance in the next poll.
    deferred: BTreeSet<u32>,
    /// Calls that have been given replies or a status, until those have gone out.
    writing: Vec<u32>,
}

impl Session {
    pub fn new(number: u32, pipe: Pipe) -> Self {
        let handshake = Builder::new()
            .max_concurrent_streams(MAX_CALLS_PER_CONNECTION)
            .max_header_list_size(MAX_HEADER_BYTES)
            .max_frame_size(MAX_FRAME_BYTES)
            .initial_window_size(STREAM_WINDOW_BYTES)
            .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
            .max_pending_accept_reset_streams(MAX_RESETS)
            .max_local_error_reset_streams(Some(MAX_RESETS))
            .handshake(pipe);
        let woken = Woken::default();
        Self {
            number,
            state: State::Greeting(Box::new(handshake)),
            calls: HashMap::new(),
            waker: woken.waker(CONNECTION),
            woken,
            deferred: BTreeSet::new(),
            writing: Vec::new(),
        }
    }

    pub fn is_greeting(&self) -> bool {
        matches!(self.state, State::Greeting(_))
    }

    pub fn is_closed(&self) -> bool {
        matches!(self.state, State::Closed)
    }

    pub fn has_calls(&self) -> bool {
        !self.calls.is_empty()
    }

    pub fn has_deferred_calls(&self) -> bool {
        !self.deferred.is_empty()
    }

    /// Takes up the calls that the last poll put off.
    pub fn resume(&mut self) {
        self.woken.streams().extend(mem::take(&mut self.deferred));
    }

    /// Reads what the pipe holds, and writes what it has room for.
    pub fn advance(&mut self, context: &mut Context) {
        loop {
            while let Some((request, respond)) = self.accept(context) {
                self.open(request, respond, context);
            }
            // Only once resets have been seen: they drop a call's replies, which would look as if those had been sent.
            if self.woken.streams().is_empty() {
                self.note_sent_replies(context);
            }
            let woken = mem::take(&mut *self.woken.streams());
            if woken.is_empty() {
                return;
            }
            for stream in woken {
                if !self.deferred.contains(&stream) {
                    self.step(stream, context, Call::advance);
                }
            }
        }
    }

    fn accept(&mut self, context: &mut Context) -> Option<(Request<RecvStream>, SendResponse<Bytes>)> {
        let task = &mut task::Context::from_waker(&self.waker);
        if let State::Greeting(handshake) = &mut self.state {
            let Poll::Ready(greeted) = Pin::new(&mut **handshake).poll(task) else { return None };
            self.state = greeted.map_or(State::Closed, |mut connection| {
                let pings = connection.ping_pong();
                State::Open(Box::new(connection), pings)
            });
        }
        let State::Open(connection, _) = &mut self.state else { return None };
        match connection.poll_accept(task) {
            Poll::Ready(Some(Ok(accepted))) => return Some(accepted),
            Poll::Ready(_) => self.close(context),
            Poll::Pending => {}
        }
        None
    }

    fn open(&mut self, request: Request<RecvStream>, mut respond: SendResponse<Bytes>, context: &mut Context) {
        let method = context.settings.methods.iter().position(|method| method.path == request.uri().path());
        if request.method() != Method::POST || !headers::is_grpc(request.headers()) {
            let mut response = Response::new(());
            *response.status_mut() = StatusCode::UNSUPPORTED_MEDIA_TYPE;
            let _ = respond.send_response(response, true);
        } else if context.open_calls.total() >= MAX_CALLS {
            respond.send_reset(Reason::REFUSED_STREAM);
        } else if let Some(method) = method {
            let stream = respond.stream_id().as_u32();
            let call = Call::new(self.id(stream), method, request, respond, self.woken.waker(stream), context);
            self.calls.insert(stream, call);
            self.woken.streams().push(stream);
        } else {
            let status = Status { code: UNIMPLEMENTED, details: "the server has no such method", retry_after_ms: None };
            let _ = respond.send_response(headers::status_only(status), true);
        }
    }

    fn id(&self, stream: u32) -> CallId {
        CallId::from(self.number) << 32 | CallId::from(stream)
    }

    fn step(&mut self, stream: u32, context: &mut Context, action: fn(&mut Call, &mut Context) -> Progress) {
        match self.calls.get_mut(&stream).map(|call| action(call, context)) {
            Some(Progress::Deferred) => drop(self.deferred.insert(stream)),
            Some(Progress::Over) => self.calls.remove(&stream).expect("it was just there").close(context),
            Some(Progress::Waiting) | None => {}
        }
    }

    fn note_sent_replies(&mut self, context: &mut Context) {
        let mut writing = mem::take(&mut self.writing);
        writing.sort_unstable();
        writing.dedup();
        writing.retain(|&stream| {
            let Some(call) = self.calls.get_mut(&stream) else { return false };
            let (sent, unsent) = (call.newly_sent(context.now), call.unsent());
            if !call.is_finished() && sent > 0 {
                context.events.push(Event::Sent(self.id(stream), sent));
            } else if call.is_finished() && unsent == 0 {
                self.calls.remove(&stream);
            }
            unsent > 0
        });
        self.writing = writing;
    }

    /// This and the next two do nothing if the call is over.
    pub fn send(&mut self, id: CallId, messages: &[&[u8]], context: &Context) {
        self.write(id, |call| {
            // Small messages share a frame. A large one goes alone, so that it is counted as sent as soon as it is.
            messages.chunk_by(|one, next| one.len() + next.len() < 2 << 10).for_each(|run| call.send(run, context));
        });
    }

    pub fn finish(&mut self, id: CallId, status: Status) {
        self.write(id, |call| call.finish(status));
    }

    pub fn pause(&mut self, id: CallId, paused: bool) {
        self.write(id, |call| call.pause(paused));
    }

    fn write(&mut self, id: CallId, action: impl FnOnce(&mut Call)) {
        if let Some(call) = self.calls.get_mut(&(id as u32)) {
            action(call);
            self.writing.push(id as u32);
        }
    }

    pub fn check_time(&mut self, context: &mut Context) {
        for stream in Vec::from_iter(self.calls.keys().copied()) {
            self.step(stream, context, Call::check_time);
        }
    }

    pub fn ping(&mut self) {
        if let State::Open(_, Some(pings)) = &mut self.state {
            let _ = pings.poll_pong(&mut task::Context::from_waker(&self.waker)); // the last one's answer
            let _ = pings.send_ping(Ping::opaque());
        }
    }

    /// Tells the caller to start no more calls. Unless `now`, those that are already on their way are still served.
    pub fn go_away(&mut self, now: bool) {
        match &mut self.state {
            State::Open(connection, _) if now => connection.abrupt_shutdown(Reason::NO_ERROR),
            State::Open(connection, _) => connection.graceful_shutdown(),
            _ if now => self.state = State::Closed,
            _ => {}
        }
    }

    pub fn close(&mut self, context: &mut Context) {
        for (_, call) in self.calls.drain() {
            call.close(context);
        }
        self.state = State::Closed;
    }

    /// Tells the handlers that every call is over, without touching HTTP/2, whose state a panic may have broken.
    pub fn report_lost_calls(&self, context: &mut Context) {
        context.events.extend(self.calls.keys().map(|&stream| Event::Cancelled(self.id(stream))));
    }
}

//! One gRPC call, from its headers until the last of its replies has gone out.

use std::task::{self, Poll, Waker};
use std::time::Instant;

use bytes::Bytes;
use h2::server::SendResponse;
use h2::{Reason, RecvStream, SendStream};
use http::header::AUTHORIZATION;
use http::{HeaderMap, Request};

use crate::context::{CallId, Context, Event, Head, Problem};
use crate::framing::{self, Decoder, Encoding};
use crate::headers::{self, Status};
use crate::meter::{Charge, Meter};

/// Once a poll has decompressed this much, other compressed messages wait for the next, so that the loop keeps turning.
const INFLATED_BYTES_PER_POLL: usize = 1 << 20;
/// A request up to this size is never refused for lack of room, so probes are answered under any load.
const SMALL_BYTES: usize = 1 << 10;

#[derive(PartialEq)]
pub enum Progress {
    Waiting,
    /// It has a message that the next poll is to decode.
    Deferred,
    Over,
}

pub struct Call {
    head: Head,
    streaming: bool,
    waker: Waker,
    _open: Charge,

    body: RecvStream,
    decoder: Decoder,
    buffered: Charge,
    /// Since when the caller has owed us the rest of a message.
    incomplete_since: Option<Instant>,
    /// Whether the handlers have heard of the call.
    announced: bool,
    reading: bool,
    paused: bool,

    respond: SendResponse<Bytes>,
    replies: Option<SendStream<Bytes>>,
    reply_encoding: Encoding,
    /// Counts messages.
    unsent: Meter,
    last_unsent: usize,
    last_sent_at: Instant,
    finished: bool,
}

/// Framed replies, counted until HTTP/2 has written them and lets go.
struct Outgoing {
    data: Vec<u8>,
    _charges: [Charge; 2],
}

impl AsRef<[u8]> for Outgoing {
    fn as_ref(&self) -> &[u8] {
        &self.data
    }
}

impl Call {
    pub fn new(
        id: CallId,
        method: usize,
        request: Request<RecvStream>,
        respond: SendResponse<Bytes>,
        waker: Waker,
        context: &Context,
    ) -> Self {
        let (parts, body) = request.into_parts();
        let (fields, kind) = (&parts.headers, &context.settings.methods[method]);
        let deadline = headers::timeout(fields).and_then(|timeout| context.now.checked_add(timeout));
        let (authorization, trace) = (fields.get(AUTHORIZATION).cloned(), headers::trace(fields));
        Self {
            head: Head { id, method, authorization, trace, deadline },
            streaming: kind.streaming,
            waker,
            _open: context.open_calls.charge(1),
            body,
            decoder: Decoder::new(headers::request_encoding(fields), kind.max_message_bytes),
            buffered: context.buffered.charge(0),
            incomplete_since: None,
            announced: false,
            reading: true,
            paused: false,
            respond,
            replies: None,
            reply_encoding: headers::reply_encoding(fields, context.settings.compression),
            unsent: Meter::default(),
            last_unsent: 0,
            last_sent_at: context.now,
            finished: false,
        }
    }

    /// Takes in what the caller has sent since the last time.
    pub fn advance(&mut self, context: &mut Context) -> Progress {
        let waker = self.waker.clone();
        let task = &mut task::Context::from_waker(&waker);
        let reset = match &mut self.replies {
            Some(replies) => replies.poll_reset(task),
            None => self.respond.poll_reset(task),
        };
        if reset.is_ready() {
            return Progress::Over;
        }
        let mut ended = false;
        while let Poll::Ready(chunk) = self.body.poll_data(task) {
            match chunk {
                Some(Ok(data)) if self.reading => self.decoder.push(&data),
                Some(Ok(_)) => {}
                Some(Err(_)) => return Progress::Over,
                None => {
                    ended = true;
                    break;
                }
            }
        }
        if !self.reading {
            return Progress::Waiting;
        }
        self.read(ended, context).unwrap_or_else(|problem| {
            self.refuse(problem, context);
            Progress::Waiting
        })
    }

    fn read(&mut self, ended: bool, context: &mut Context) -> Result<Progress, Problem> {
        // Nothing is decompressed until the handlers have had a turn to refuse the caller.
        let may_inflate = self.announced;
        if self.streaming {
            self.announce(context);
        }
        let mut deferred = false;
        while !self.paused {
            let compressed = self.decoder.next_is_compressed();
            deferred = compressed && (!may_inflate || context.inflated > INFLATED_BYTES_PER_POLL);
            if deferred {
                break;
            }
            let taken = self.decoder.take();
            if compressed {
                let message_bytes = |message: &Option<Bytes>| message.as_ref().map_or(0, Bytes::len);
                context.inflated += taken.as_ref().map_or(INFLATED_BYTES_PER_POLL + 1, message_bytes);
            }
            let Some(message) = taken? else { break };
            self.incomplete_since = None;
            if !self.streaming {
                self.announced = true;
                self.stop_reading();
                let (authorization, trace) = (self.head.authorization.take(), self.head.trace.take());
                context.events.push(Event::Request(Head { authorization, trace, ..self.head }, message));
                return Ok(Progress::Waiting);
            }
            context.events.push(Event::Message(self.head.id, message));
        }
        self.announce(context);
        self.keep_within_budget(context)?;
        if deferred {
            return Ok(Progress::Deferred);
        }
        if !self.paused {
            self.ask_for_more(ended, context)?;
        }
        Ok(Progress::Waiting)
    }

    fn keep_within_budget(&mut self, context: &Context) -> Result<(), Problem> {
        let bytes = self.decoder.buffered() + self.head.authorization.as_ref().map_or(0, |value| value.len());
        self.buffered.set(bytes);
        let over = context.buffered.total() + context.held > context.settings.max_bytes_in_flight.max(bytes);
        if over && bytes > SMALL_BYTES { Err(Problem::Busy) } else { Ok(()) }
    }

    fn ask_for_more(&mut self, ended: bool, context: &mut Context) -> Result<(), Problem> {
        let between_messages = self.decoder.buffered() == 0;
        if ended {
            if !between_messages {
                return Err(Problem::Malformed);
            }
            if !self.streaming {
                return Err(Problem::NoRequest);
            }
            self.stop_reading();
            context.events.push(Event::HalfClosed(self.head.id));
            return Ok(());
        }
        if !(self.streaming && between_messages) {
            self.incomplete_since.get_or_insert(context.now);
        }
        let window = self.body.flow_control();
        window.release_capacity(window.used_capacity()).map_err(|_| Problem::Malformed)
    }

    fn announce(&mut self, context: &mut Context) {
        if !std::mem::replace(&mut self.announced, true) {
            context.events.push(Event::Opened(self.head.clone()));
        }
    }

    fn stop_reading(&mut self) {
        (self.reading, self.incomplete_since) = (false, None);
        self.decoder.clear();
        self.buffered.set(0);
    }

    fn refuse(&mut self, problem: Problem, context: &mut Context) {
        self.stop_reading();
        context.events.push(Event::Refused(self.head.id, self.head.method, problem));
    }

    /// While a stream is paused it gives no messages, and flow control holds its caller back.
    pub fn pause(&mut self, paused: bool) {
        (self.paused, self.incomplete_since) = (paused, None);
        if !paused {
            self.waker.wake_by_ref();
        }
    }

    /// An error from HTTP/2 means that the caller has gone, which `advance` reports.
    pub fn send(&mut self, messages: &[&[u8]], context: &Context) {
        if self.finished {
            return;
        }
        let Some(data) = framing::encode(messages, self.reply_encoding) else {
            return self.respond.send_reset(Reason::INTERNAL_ERROR);
        };
        if self.replies.is_none() {
            self.replies = self.respond.send_response(headers::response(self.reply_encoding), false).ok();
        }
        if self.last_unsent == 0 {
            self.last_sent_at = context.now;
        }
        self.last_unsent += messages.len();
        let _charges = [self.unsent.charge(messages.len()), context.buffered.charge(data.len())];
        if let Some(replies) = &mut self.replies {
            let _ = replies.send_data(Bytes::from_owner(Outgoing { data, _charges }), false);
        }
    }

    pub fn finish(&mut self, status: Status) {
        if std::mem::replace(&mut self.finished, true) {
            return;
        }
        self.stop_reading();
        if let Some(replies) = &mut self.replies {
            let mut trailers = HeaderMap::new();
            status.add_to(&mut trailers);
            let _ = replies.send_trailers(trailers);
        } else {
            let _ = self.respond.send_response(headers::status_only(status), true);
        }
    }

    pub fn is_finished(&self) -> bool {
        self.finished
    }

    pub fn unsent(&self) -> usize {
        self.unsent.total()
    }

    /// How many replies have gone out since the last time that this was asked.
    pub fn newly_sent(&mut self, now: Instant) -> usize {
        let unsent = self.unsent();
        let count = std::mem::replace(&mut self.last_unsent, unsent) - unsent;
        if count > 0 {
            self.last_sent_at = now;
        }
        count
    }

    pub fn check_time(&mut self, context: &mut Context) -> Progress {
        if self.unsent() > 0 && context.transfer_is_late(self.last_sent_at) {
            self.respond.send_reset(Reason::CANCEL);
            return Progress::Over;
        }
        if !self.finished && self.head.deadline.take_if(|deadline| *deadline < context.now).is_some() {
            self.refuse(Problem::Deadline, context);
        } else if self.incomplete_since.is_some_and(|since| context.transfer_is_late(since)) {
            self.refuse(Problem::Slow, context);
        }
        Progress::Waiting
    }

    /// Ends the call for good, and tells the handlers if they still think it open.
    pub fn close(self, context: &mut Context) {
        if self.announced && !self.finished {
            context.events.push(Event::Cancelled(self.head.id));
        }
    }
}

//! The listener and all its connections.

use std::collections::HashMap;
use std::io::{self, ErrorKind};
use std::mem;
use std::os::fd::{AsRawFd, RawFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use mio::net::{TcpListener, TcpStream};
use mio::{Events, Interest, Poll, Token, Waker};
use rustls::ServerConfig;

use crate::connection::Connection;
use crate::context::{CallId, Context, Event, Settings};
use crate::pipe;
use crate::session::Session;
use crate::socket::Socket;

const LISTENER: Token = Token(usize::MAX);
const WAKER: Token = Token(usize::MAX - 1);
/// The most sockets that one poll reads, and the most connections that it accepts.
const SOCKETS_PER_POLL: usize = 256;
const TIME_CHECK_INTERVAL: Duration = Duration::from_millis(100);

pub struct Server {
    context: Context,
    selector: Poll,
    ready: Events,
    /// Makes the selector's descriptor readable, to ask for another poll.
    waker: Waker,
    listener: Option<TcpListener>,
    may_accept: bool,
    tls: Option<Arc<ServerConfig>>,
    connections: HashMap<u32, Connection>,
    last_number: u32,
    /// Connections for the next poll to advance, and those that `flush` has something to write for.
    due: Vec<u32>,
    unflushed: Vec<u32>,
    polls: usize,
    next_time_check: Instant,
    scratch: Vec<u8>,
}

impl Server {
    pub fn new(
        listener: std::net::TcpListener,
        settings: Settings,
        tls: Option<Arc<ServerConfig>>,
    ) -> io::Result<Self> {
        listener.set_nonblocking(true)?;
        let (selector, mut listener) = (Poll::new()?, TcpListener::from_std(listener));
        selector.registry().register(&mut listener, LISTENER, Interest::READABLE)?;
        Ok(Self {
            context: Context::new(settings),
            waker: Waker::new(selector.registry(), WAKER)?,
            selector,
            ready: Events::with_capacity(SOCKETS_PER_POLL),
            listener: Some(listener),
            may_accept: true,
            tls,
            connections: HashMap::new(),
            last_number: 0,
            due: Vec::new(),
            unflushed: Vec::new(),
            polls: 0,
            next_time_check: Instant::now(),
            scratch: vec![0; pipe::CAPACITY],
        })
    }

    /// Readable whenever `poll` has something to do. The limits on time also need a poll a few times a second.
    pub fn descriptor(&self) -> RawFd {
        self.selector.as_raw_fd()
    }

    pub fn connections(&self) -> usize {
        self.connections.len()
    }

    pub fn buffered_bytes(&self) -> usize {
        self.context.buffered.total()
    }

    /// Does what can be done without waiting. `held` is the bytes of requests and replies that the handlers hold.
    pub fn poll(&mut self, held: usize) -> io::Result<Vec<Event>> {
        (self.context.now, self.context.held, self.context.inflated) = (Instant::now(), held, 0);
        match self.selector.poll(&mut self.ready, Some(Duration::ZERO)) {
            Err(error) if error.kind() != ErrorKind::Interrupted => return Err(error),
            _ => {}
        }
        for event in &self.ready {
            let number = event.token().0 as u32;
            if event.token() == LISTENER {
                self.may_accept = true;
            } else if let Some(connection) = self.connections.get_mut(&number).filter(|_| event.token() != WAKER) {
                connection.socket.hung_up |= event.is_read_closed() || event.is_error();
                connection.socket.readable |= event.is_readable() || connection.socket.hung_up;
                self.due.push(number);
            }
        }
        self.due.append(&mut self.unflushed);
        let mut scratch = mem::take(&mut self.scratch);
        // The first connections may use up the poll's allowance for decompression, so they take turns at being first.
        let (mut due, turn) = (distinct(&mut self.due), self.polls);
        let first = turn % due.len().max(1);
        due.rotate_left(first);
        self.polls = turn.wrapping_add(1);
        for number in due {
            self.with(number, |connection, context| connection.poll(&mut scratch, context));
        }
        self.scratch = scratch;
        if self.context.now >= self.next_time_check {
            self.check_time();
        }
        self.accept(SOCKETS_PER_POLL);
        if self.may_accept || !self.due.is_empty() {
            self.waker.wake()?;
        }
        Ok(mem::take(&mut self.context.events))
    }

    /// Gives `action` the session of a call, if it still has one. Nothing is written until `flush` or `poll`.
    pub fn write(&mut self, id: CallId, action: impl FnOnce(&mut Session, &mut Context)) {
        let number = (id >> 32) as u32;
        self.unflushed.push(number);
        self.context.now = Instant::now();
        self.with(number, |connection, context| {
            action(&mut connection.session, context);
            Ok(())
        });
    }

    pub fn flush(&mut self) -> io::Result<()> {
        for number in distinct(&mut self.unflushed) {
            self.with(number, Connection::flush);
        }
        if self.context.events.is_empty() && self.due.is_empty() { Ok(()) } else { self.waker.wake() }
    }

    /// Accepts no more connections, and asks those that are open to finish their calls and leave.
    pub fn stop_listening(&mut self) -> io::Result<()> {
        self.may_accept = true;
        self.accept(self.context.settings.max_connections); // or those in the backlog would be reset
        (self.listener, self.next_time_check) = (None, self.context.now);
        self.waker.wake()
    }

    fn accept(&mut self, most: usize) {
        for _ in 0..most {
            match self.listener.as_ref().filter(|_| self.may_accept).map(TcpListener::accept) {
                Some(Ok((tcp, _))) if self.connections.len() < self.context.settings.max_connections => {
                    let _ = self.add(tcp); // a failure costs only that connection
                }
                Some(Ok(_)) => {}
                // After an error, such as a lack of descriptors, the next check of the time tries again.
                Some(Err(_)) | None => return self.may_accept = false,
            }
        }
    }

    fn add(&mut self, mut tcp: TcpStream) -> io::Result<()> {
        let mut number = self.last_number.wrapping_add(1);
        while self.connections.contains_key(&number) {
            number = number.wrapping_add(1);
        }
        self.last_number = number;
        self.selector.registry().register(&mut tcp, Token(number as usize), Interest::READABLE | Interest::WRITABLE)?;
        let socket = Socket::new(tcp, self.tls.as_ref())?;
        self.connections.insert(number, Connection::new(number, socket, self.context.now));
        Ok(())
    }

    fn check_time(&mut self) {
        (self.next_time_check, self.may_accept) = (self.context.now + TIME_CHECK_INTERVAL, true);
        let closing = self.listener.is_none();
        for number in Vec::from_iter(self.connections.keys().copied()) {
            self.with(number, |connection, context| connection.check_time(closing, context));
        }
    }

    /// An error or a panic in `action` ends that connection and no other.
    fn with(&mut self, number: u32, action: impl FnOnce(&mut Connection, &mut Context) -> io::Result<()>) {
        let Some(connection) = self.connections.get_mut(&number) else { return };
        if let Ok(Ok(())) = catch_unwind(AssertUnwindSafe(|| action(connection, &mut self.context))) {
            if connection.has_work() {
                self.due.push(number);
            }
        } else if let Some(connection) = self.connections.remove(&number) {
            connection.session.report_lost_calls(&mut self.context);
            let _ = catch_unwind(AssertUnwindSafe(|| drop(connection)));
        }
    }
}

/// Empties the list, and gives each of its numbers once.
fn distinct(numbers: &mut Vec<u32>) -> Vec<u32> {
    let mut numbers = mem::take(numbers);
    numbers.sort_unstable();
    numbers.dedup();
    numbers
}

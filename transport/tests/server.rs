//! Connections, on real loopback sockets.

mod support;

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::time::{Duration, Instant};

use freshrank_transport::context::{CallId, Event, Settings};
use freshrank_transport::server::Server;
use support::*;

fn listen(settings: Settings) -> (Server, SocketAddr) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    (Server::new(listener, settings, None).unwrap(), address)
}

fn poll_until<T>(server: &mut Server, mut found: impl FnMut(&Server, Vec<Event>) -> Option<T>) -> T {
    let began = Instant::now();
    loop {
        let events = server.poll(0).unwrap();
        if let Some(result) = found(server, events) {
            return result;
        }
        assert!(began.elapsed() < TIMEOUT, "it never happened");
        std::thread::sleep(Duration::from_millis(1));
    }
}

fn call(server: &mut Server, caller: &mut TcpStream, stream: u32) -> CallId {
    caller.write_all(&unary(stream, b"ask")).unwrap();
    poll_until(server, |_, events| if let [.., Event::Request(head, _)] = &events[..] { Some(head.id) } else { None })
}

fn connect(address: SocketAddr) -> TcpStream {
    let mut caller = TcpStream::connect(address).unwrap();
    caller.write_all(&greeting()).unwrap();
    caller
}

fn until_cancelled(server: &mut Server, id: CallId) {
    poll_until(server, |_, events| matches!(events[..], [Event::Cancelled(given)] if given == id).then_some(()));
}

fn until_closed(server: &mut Server, caller: &mut TcpStream) {
    caller.set_nonblocking(true).unwrap();
    let open = |error: std::io::Error| error.kind() == std::io::ErrorKind::WouldBlock;
    poll_until(server, |_, _| (!caller.read_to_end(&mut Vec::new()).is_err_and(open)).then_some(()));
}

#[test]
fn a_panic_or_a_malformed_frame_costs_only_its_connection() {
    let (mut server, address) = listen(settings());
    let (mut bystander, mut first) = (connect(address), connect(address));
    let id = call(&mut server, &mut first, 1);
    server.write(id, |_, _| panic!("on purpose"));
    until_cancelled(&mut server, id);
    until_closed(&mut server, &mut first);

    let mut second = connect(address);
    let id = call(&mut server, &mut second, 1);
    second.write_all(&frame(SETTINGS, 0, 1, b"odd")).unwrap();
    until_cancelled(&mut server, id);
    until_closed(&mut server, &mut second);
    call(&mut server, &mut bystander, 1);
}

#[test]
fn a_connection_over_the_limit_is_closed_and_one_that_hangs_up_makes_room() {
    let (mut server, address) = listen(settings());
    let (mut first, _second) = (connect(address), connect(address));
    let id = call(&mut server, &mut first, 1);
    until_closed(&mut server, &mut connect(address));
    drop(first);
    until_cancelled(&mut server, id);
    call(&mut server, &mut connect(address), 1);
}

#[test]
fn callers_that_never_greet_or_never_call_are_sent_away() {
    let short = Duration::from_millis(10);
    let (mut server, address) = listen(Settings { transfer_timeout: short, idle_timeout: short, ..settings() });
    let (mut silent, mut idle) = (TcpStream::connect(address).unwrap(), connect(address));
    until_closed(&mut server, &mut silent);
    until_closed(&mut server, &mut idle);
}

#[test]
fn a_stopping_server_serves_the_calls_that_it_has_and_then_closes() {
    let (mut server, address) = listen(settings());
    let mut caller = connect(address);
    let id = call(&mut server, &mut caller, 1);
    server.stop_listening().unwrap();
    let began = Instant::now();
    poll_until(&mut server, |server, events| {
        assert!(events.is_empty() && server.connections() == 1);
        (began.elapsed() > Duration::from_secs(1)).then_some(())
    });
    server.write(id, |session, _| session.finish(id, Default::default()));
    poll_until(&mut server, |server, _| (server.connections() == 0).then_some(()));
}

#[test]
fn a_caller_that_reads_nothing_is_not_read_until_it_does() {
    let (mut server, address) = listen(settings());
    let mut caller = connect(address);
    let id = call(&mut server, &mut caller, 1);
    let window = (1u32 << 30).to_be_bytes();
    caller.write_all(&[frame(WINDOW_UPDATE, 0, 0, &window), frame(WINDOW_UPDATE, 0, 1, &window)].concat()).unwrap();
    call(&mut server, &mut caller, 3);
    server.write(id, |session, context| session.send(id, &[&vec![0; 64 << 20]], context));
    for _ in 0..200 {
        server.poll(0).unwrap(); // until the sockets' own buffers are full too
        std::thread::sleep(Duration::from_millis(5));
    }
    caller.write_all(&unary(5, b"ask")).unwrap();
    assert!((0..5).all(|_| server.poll(0).unwrap().is_empty()));

    caller.set_nonblocking(true).unwrap();
    poll_until(&mut server, |_, events| {
        let _ = caller.read(&mut [0; 1 << 16]);
        matches!(events[..], [Event::Request(..)]).then_some(())
    });
    assert!(server.buffered_bytes() > 0, "the request waited for the whole reply");
}

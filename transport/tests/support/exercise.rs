//! What must hold for any bytes at all. The fuzzer chooses them in `fuzz/`, and a seeded generator in `random.rs`.

use std::collections::HashSet;
use std::time::Duration;

use freshrank_transport::context::{CallId, Event, Problem};
use freshrank_transport::envelope;
use freshrank_transport::framing::{Decoder, Encoding};
use freshrank_transport::headers::Status;

use super::*;

const ENCODINGS: [Encoding; 3] = [Encoding::Identity, Encoding::Gzip, Encoding::Deflate];

/// Returns how many messages reached the handlers.
pub fn exercise(input: &[u8]) -> usize {
    cutting_changes_nothing(input);
    if let Some(parts) = envelope::split(input) {
        let fields = parts.parameters.iter().chain(&parts.tensors).map(|field| field.len());
        assert!(parts.header.len() + parts.id.len() + fields.sum::<usize>() <= input.len());
        assert_eq!(envelope::split(&parts.header).unwrap().header, parts.header);
    }
    play(input)
}

fn cutting_changes_nothing(input: &[u8]) {
    let [choice, piece, bytes @ ..] = input else { return };
    let decode = |piece: usize| {
        let (mut decoder, mut messages) = (Decoder::new(ENCODINGS.get(*choice as usize % 4).copied(), 200), Vec::new());
        let outcome: Result<(), Problem> = bytes.chunks(piece).try_for_each(|chunk| {
            decoder.push(chunk);
            while let Some(message) = decoder.take()? {
                assert!(message.len() <= 200);
                messages.push(message);
            }
            Ok(())
        });
        (messages, outcome)
    };
    assert_eq!(decode(*piece as usize + 1), decode(usize::MAX));
}

/// Reads the input as steps of a caller and of the handlers: an action, a number, a length and that many bytes.
fn play(mut input: &[u8]) -> usize {
    let (mut caller, mut next_stream, mut delivered) = (Caller::new(), 1u32, 0);
    let (mut requested, mut over) = (HashSet::<CallId>::new(), HashSet::<CallId>::new());
    while let [action, number, length, rest @ ..] = input {
        let bytes;
        (bytes, input) = rest.split_at((*length as usize % 32).min(rest.len()));
        let stream = next_stream.saturating_sub(2 + 2 * u32::from(number % 3)).max(1);
        let (id, encoding) = (CallId::from(stream), ENCODINGS[*number as usize / 3 % 3]);
        let mut sending = Vec::new();
        match if next_stream == 1 { 0 } else { action % 16 } {
            0..=2 => {
                let timeout = String::from_utf8_lossy(&bytes[..bytes.len().min(3)]).replace(char::is_control, "1");
                let name = encoding.name();
                let extra = [("grpc-encoding", name), ("grpc-accept-encoding", name), ("grpc-timeout", &timeout)];
                sending = open(next_stream, if number & 16 == 0 { UNARY } else { STREAM }, &extra);
                next_stream += 2;
            }
            3..=5 => {
                let body = bytes.repeat(if *length > 240 { 400 } else { 1 });
                sending = frame(DATA, number >> 7, stream, &message(&body, encoding));
            }
            6 => sending = frame(DATA, number >> 7, stream, bytes),
            7 => sending = frame(RST_STREAM, 0, stream, &[0, 0, 0, 8]),
            8 => sending = frame(WINDOW_UPDATE, 0, stream * u32::from(number & 1), &[0, 0, *length, 1]),
            9 if *number > 200 => sending = frame(number % 10, *length, stream, bytes),
            9 if *number < 20 => sending = bytes.to_vec(),
            9 => drop(caller.frames()),
            10 | 11 => caller.session.send(id, &[&bytes.repeat(10 * *number as usize)], &caller.context),
            12 => {
                let details = &String::from_utf8_lossy(bytes);
                caller.session.finish(id, Status { code: u16::from(number % 17), details, retry_after_ms: None });
            }
            13 => caller.session.pause(id, number & 8 == 0),
            14 if *number == 0 => caller.session.go_away(length & 1 == 0),
            _ => {
                caller.context.now += Duration::from_secs(u64::from(*number / 4));
                caller.session.check_time(&mut caller.context);
            }
        }
        for event in caller.send(&sending) {
            let (id, message) = match &event {
                Event::Request(head, message) => (head.id, Some(message)),
                Event::Message(id, message) => (*id, Some(message)),
                Event::Opened(head) => (head.id, None),
                Event::HalfClosed(id) | Event::Sent(id, _) | Event::Refused(id, ..) | Event::Cancelled(id) => {
                    (*id, None)
                }
            };
            assert!(!over.contains(&id), "{event:?} after the call was cancelled");
            assert!(message.is_none_or(|message| message.len() <= MAX_MESSAGE_BYTES));
            delivered += usize::from(message.is_some());
            match event {
                Event::Request(..) => assert!(requested.insert(id), "a second request on one call"),
                Event::Cancelled(_) => drop(over.insert(id)),
                _ => {}
            }
        }
    }
    let Caller { session, context, .. } = caller;
    drop(session);
    assert_eq!((context.buffered.total(), context.open_calls.total()), (0, 0));
    delivered
}

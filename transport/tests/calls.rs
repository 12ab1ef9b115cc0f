//! What the handlers hear of a call, and each limit on one.

mod support;

use std::time::Duration;

use freshrank_transport::context::Event::*;
use freshrank_transport::context::Problem;
use freshrank_transport::framing::Encoding::{Gzip, Identity};
use freshrank_transport::headers::Status;
use freshrank_transport::session::{MAX_HEADER_BYTES, MAX_RESETS};
use support::*;

const LATE: Duration = Duration::from_secs(TIMEOUT.as_secs() + 1);

#[test]
fn a_call_that_arrives_whole_is_one_event_and_is_forgotten_once_answered() {
    let mut caller = Caller::new();
    assert!(matches!(&caller.send(&unary(1, b"ask"))[..], [Request(head, body)] if head.id == 1 && body == "ask"));
    caller.session.send(1, &[b"answer"], &caller.context);
    caller.session.finish(1, Status::default());
    assert!(caller.send(&[]).is_empty());
    assert_eq!(caller.frames(), [(HEADERS, 1), (DATA, 1), (HEADERS, 1)]);
    assert!(!caller.session.has_calls());
}

#[test]
fn a_wrong_message_is_refused_with_its_cause() {
    let too_long = vec![0; MAX_MESSAGE_BYTES + 1];
    for (encoding, sent, problem) in [
        ("identity", message(&too_long, Identity)[..5].to_vec(), Problem::TooLarge),
        ("gzip", message(&too_long, Gzip), Problem::TooLarge),
        ("deflate", message(b"ask", Gzip), Problem::Malformed),
        ("identity", message(b"ask", Gzip), Problem::Malformed),
        ("identity", message(b"ask", Identity)[..6].to_vec(), Problem::Malformed),
        ("snappy", message(b"ask", Gzip), Problem::UnknownEncoding),
        ("identity", vec![], Problem::NoRequest),
    ] {
        let mut caller = Caller::new();
        caller.send(&open(1, UNARY, &[("grpc-encoding", encoding)]));
        let events = caller.send(&frame(DATA, END_STREAM, 1, &sent));
        assert!(matches!(events[..], [Refused(1, 0, given)] if given == problem), "{events:?}");
    }
}

#[test]
fn nothing_is_decompressed_before_the_handlers_can_refuse_the_caller() {
    let mut caller = Caller::new();
    let call = [open(1, UNARY, &[("grpc-encoding", "gzip")]), frame(DATA, END_STREAM, 1, &message(b"ask", Gzip))];
    assert!(matches!(caller.send(&call.concat())[..], [Opened(_)]));
    assert!(matches!(&caller.send(&[])[..], [Request(_, body)] if body == "ask"));
}

#[test]
fn half_sent_requests_share_one_limit_which_small_ones_pass() {
    let (mut caller, most) = (Caller::new(), &message(&[0; MAX_MESSAGE_BYTES], Identity)[..9000]);
    let mut begin = |stream, sent| caller.send(&[open(stream, UNARY, &[]), frame(DATA, 0, stream, sent)].concat());
    assert!(matches!((&begin(1, most)[..], &begin(3, most)[..]), ([Opened(_)], [Opened(_)])));
    assert!(matches!(begin(5, most)[..], [Opened(_), Refused(5, 0, Problem::Busy)]));
    caller.context.held = usize::MAX / 2;
    assert!(matches!(caller.send(&[open(7, UNARY, &[]), frame(DATA, 0, 7, &most[..100])].concat())[..], [Opened(_)]));
    assert_eq!(caller.context.buffered.total(), 18_100);
}

#[test]
fn a_half_sent_message_has_a_time_limit_and_a_silent_stream_has_none() {
    let mut caller = Caller::new();
    caller.send(&[open(1, STREAM, &[]), open(3, STREAM, &[]), frame(DATA, 0, 3, &[0, 0])].concat());
    assert!(caller.wait(TIMEOUT).is_empty());
    assert!(matches!(caller.wait(LATE)[..], [Refused(3, 1, Problem::Slow)]));
}

#[test]
fn a_deadline_and_a_cancellation_are_each_reported_once() {
    let mut caller = Caller::new();
    caller.send(&[open(1, STREAM, &[("grpc-timeout", "1500m")]), unary(3, b"")].concat());
    assert!(caller.wait(Duration::from_secs(1)).is_empty());
    assert!(matches!(caller.wait(Duration::from_secs(1))[..], [Refused(1, 1, Problem::Deadline)]));
    assert!(matches!(caller.send(&frame(RST_STREAM, 0, 3, &[0, 0, 0, 8]))[..], [Cancelled(3)]));
    assert!(caller.wait(LATE).is_empty());
}

#[test]
fn a_paused_stream_keeps_its_messages_and_its_end_until_it_is_resumed() {
    let mut caller = Caller::new();
    caller.send(&open(1, STREAM, &[]));
    caller.session.pause(1, true);
    assert!(caller.send(&frame(DATA, END_STREAM, 1, &message(b"ask", Identity).repeat(2))).is_empty());
    assert!(caller.wait(LATE).is_empty());
    caller.session.pause(1, false);
    assert!(matches!(caller.send(&[])[..], [Message(1, _), Message(1, _), HalfClosed(1)]));
}

#[test]
fn replies_count_until_they_are_read_and_are_dropped_if_they_never_are() {
    let mut caller = Caller::new();
    caller.send(&open(1, STREAM, &[]));
    for _ in 0..3 {
        caller.session.send(1, &[&[0; 50_000]], &caller.context); // the caller's window takes one
    }
    assert!(matches!(caller.send(&[])[..], [Sent(1, 1)]));
    assert_eq!(caller.context.buffered.total(), 2 * 50_005);
    assert!(matches!(caller.wait(LATE)[..], [Cancelled(1)]));
    assert_eq!((caller.context.buffered.total(), caller.frames().last()), (0, Some(&(RST_STREAM, 1))));
}

#[test]
fn replies_that_a_cancellation_drops_are_not_reported_as_sent() {
    let mut caller = Caller::new();
    caller.send(&open(1, STREAM, &[]));
    caller.session.send(1, &[&[0; 100_000], &[0; 100_000]], &caller.context); // the caller's window takes neither
    assert!(caller.send(&[]).is_empty());
    let events = caller.send(&frame(RST_STREAM, 0, 1, &[0, 0, 0, 8]));
    assert!(matches!(events[..], [Cancelled(1)]), "{events:?}");
}

#[test]
fn headers_over_the_limit_and_unknown_methods_never_reach_the_handlers() {
    let (mut caller, value) = (Caller::new(), "x".repeat(100));
    let padding = vec![("padding", &value[..]); MAX_HEADER_BYTES as usize / 130];
    assert!(caller.send(&[open(1, UNARY, &padding), open(3, "/test/Absent", &[])].concat()).is_empty());
    let frames = caller.frames();
    assert!(frames.contains(&(HEADERS, 1)) && frames.contains(&(HEADERS, 3)), "{frames:?}");
    assert!(matches!(caller.send(&unary(5, b""))[..], [Request(..)]));
}

#[test]
fn a_flood_of_cancellations_closes_the_connection_and_a_burst_does_not() {
    for (count, closed) in [(MAX_RESETS, false), (MAX_RESETS + 1, true)] {
        let cancelled = |n| [open(2 * n + 1, UNARY, &[]), frame(RST_STREAM, 0, 2 * n + 1, &[0, 0, 0, 8])].concat();
        let mut caller = Caller::new();
        assert!(caller.send(&Vec::from_iter((0..count as u32).flat_map(cancelled))).is_empty());
        assert_eq!((caller.session.is_closed(), caller.frames().contains(&(GOAWAY, 0))), (closed, closed));
    }
}

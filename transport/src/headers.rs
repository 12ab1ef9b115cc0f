//! The headers and trailers that gRPC adds to HTTP/2.

use std::time::Duration;

use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderName, HeaderValue, Response};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

use crate::framing::Encoding;

static ENCODING: HeaderName = HeaderName::from_static("grpc-encoding");
static ACCEPT_ENCODING: HeaderName = HeaderName::from_static("grpc-accept-encoding");
static TIMEOUT: HeaderName = HeaderName::from_static("grpc-timeout");
static STATUS: HeaderName = HeaderName::from_static("grpc-status");
static MESSAGE: HeaderName = HeaderName::from_static("grpc-message");
static PUSHBACK: HeaderName = HeaderName::from_static("grpc-retry-pushback-ms");
static TRACE_PARENT: HeaderName = HeaderName::from_static("traceparent");
static TRACE_STATE: HeaderName = HeaderName::from_static("tracestate");

const MAX_TRACE_HEADER_BYTES: usize = 512;
const GRPC: &str = "application/grpc";
const ESCAPED: &AsciiSet = &CONTROLS.add(b'%');

#[derive(Clone, Copy, Default)]
pub struct Status<'a> {
    pub code: u16,
    pub details: &'a str,
    pub retry_after_ms: Option<u64>,
}

impl Status<'_> {
    pub fn add_to(&self, headers: &mut HeaderMap) {
        headers.insert(&STATUS, if self.code == 0 { HeaderValue::from_static("0") } else { self.code.into() });
        if !self.details.is_empty() {
            // HTTP/2 allows no space at either end of a value.
            let escaped = utf8_percent_encode(self.details.trim(), ESCAPED).to_string();
            headers.insert(&MESSAGE, escaped.try_into().expect("escaped text is printable ASCII"));
        }
        if let Some(delay) = self.retry_after_ms {
            headers.insert(&PUSHBACK, delay.into());
        }
    }
}

pub fn response(encoding: Encoding) -> Response<()> {
    let mut response = Response::new(());
    let headers = response.headers_mut();
    headers.insert(CONTENT_TYPE, HeaderValue::from_static(GRPC));
    headers.insert(&ACCEPT_ENCODING, HeaderValue::from_static("identity,deflate,gzip"));
    if encoding != Encoding::Identity {
        headers.insert(&ENCODING, HeaderValue::from_static(encoding.name()));
    }
    response
}

/// The whole answer to a call that gets no message.
pub fn status_only(status: Status) -> Response<()> {
    let mut response = response(Encoding::Identity);
    status.add_to(response.headers_mut());
    response
}

pub fn is_grpc(headers: &HeaderMap) -> bool {
    let rest = headers.get(CONTENT_TYPE).and_then(|value| value.as_bytes().strip_prefix(GRPC.as_bytes()));
    matches!(rest, Some([] | [b'+' | b';', ..]))
}

pub fn request_encoding(headers: &HeaderMap) -> Option<Encoding> {
    headers.get(&ENCODING).map_or(Some(Encoding::Identity), |value| Encoding::named(value.as_bytes()))
}

pub fn reply_encoding(headers: &HeaderMap, wanted: Encoding) -> Encoding {
    let accepted = || {
        let lists = headers.get_all(&ACCEPT_ENCODING).into_iter();
        lists
            .flat_map(|list| list.as_bytes().split(|&byte| byte == b','))
            .any(|name| Encoding::named(name) == Some(wanted))
    };
    if wanted != Encoding::Identity && accepted() { wanted } else { Encoding::Identity }
}

/// `traceparent`, and `tracestate` or nothing. A header over the limit counts as absent.
pub fn trace(headers: &HeaderMap) -> Option<[Vec<u8>; 2]> {
    let read = |name| headers.get(name).map(HeaderValue::as_bytes).filter(|text| text.len() <= MAX_TRACE_HEADER_BYTES);
    Some([read(&TRACE_PARENT)?.to_vec(), read(&TRACE_STATE).unwrap_or_default().to_vec()])
}

/// A number and a unit, such as `250m`. One that cannot be read sets no deadline.
pub fn timeout(headers: &HeaderMap) -> Option<Duration> {
    let (unit, digits) = headers.get(&TIMEOUT)?.as_bytes().split_last()?;
    let count = u64::from(std::str::from_utf8(digits).ok()?.parse::<u32>().ok()?);
    match unit {
        b'H' => Some(Duration::from_secs(count * 3600)),
        b'M' => Some(Duration::from_secs(count * 60)),
        b'S' => Some(Duration::from_secs(count)),
        b'm' => Some(Duration::from_millis(count)),
        b'u' => Some(Duration::from_micros(count)),
        b'n' => Some(Duration::from_nanos(count)),
        _ => None,
    }
}

//! The module `freshrank.api.grpc._native`. `_native.pyi` there describes it.

use std::net::TcpListener;
use std::os::fd::{FromRawFd, RawFd};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyList, PyTuple};

use crate::context::{CallId, Event, Head, Method, Settings};
use crate::framing::Encoding;
use crate::headers::Status;
use crate::{envelope, server, socket};

type Bytes<'py> = Bound<'py, PyBytes>;
type List<'py> = Bound<'py, PyList>;

#[pyclass]
struct Server {
    /// The lock is only there for the type's sake: one thread uses a server.
    inner: Mutex<server::Server>,
    reports_traces: bool,
}

impl Server {
    fn inner(&mut self) -> &mut server::Server {
        self.inner.get_mut().unwrap_or_else(PoisonError::into_inner)
    }
}

#[pymethods]
impl Server {
    #[new]
    #[allow(clippy::too_many_arguments)]
    fn new(
        listener: RawFd,
        methods: Vec<(String, bool, usize)>,
        tls: Option<(Bytes, Bytes, Option<Bytes>)>,
        compression: &str,
        max_connections: usize,
        max_bytes_in_flight: usize,
        transfer_timeout_s: f64,
        idle_timeout_s: f64,
    ) -> PyResult<Self> {
        // SAFETY: the caller has detached this descriptor from its socket, so nothing else closes it.
        let listener = unsafe { TcpListener::from_raw_fd(listener) };
        let tls = tls.map(|(chain, key, client_ca)| {
            socket::tls_config(chain.as_bytes(), key.as_bytes(), client_ca.as_ref().map(|pem| pem.as_bytes()))
        });
        let tls = tls.transpose().map_err(|error| PyValueError::new_err(error.to_string()))?;
        let method = |(path, streaming, max_message_bytes)| Method { path, streaming, max_message_bytes };
        let settings = Settings {
            methods: methods.into_iter().map(method).collect(),
            compression: Encoding::named(compression.as_bytes()).unwrap_or(Encoding::Identity),
            max_connections,
            max_bytes_in_flight,
            transfer_timeout: Duration::from_secs_f64(transfer_timeout_s),
            idle_timeout: Duration::from_secs_f64(idle_timeout_s),
        };
        Ok(Self { inner: server::Server::new(listener, settings, tls)?.into(), reports_traces: false })
    }

    fn report_traces(&mut self) {
        self.reports_traces = true;
    }

    fn fileno(&mut self) -> RawFd {
        self.inner().descriptor()
    }

    fn connections(&mut self) -> usize {
        self.inner().connections()
    }

    fn buffered_bytes(&mut self) -> usize {
        self.inner().buffered_bytes()
    }

    fn poll<'py>(&mut self, py: Python<'py>, held_bytes: usize) -> PyResult<(List<'py>, List<'py>)> {
        let server = self.inner();
        let happened = py.detach(|| server.poll(held_bytes))?;
        let (events, requests, now) = (PyList::empty(py), PyList::empty(py), Instant::now());
        let bytes = |data: &[u8]| PyBytes::new(py, data);
        let read = |head: Head| {
            let left_s = head.deadline.map_or(f64::INFINITY, |at| at.saturating_duration_since(now).as_secs_f64());
            (head.id, head.method, head.authorization.map(|value| bytes(value.as_bytes())), head.id >> 32, left_s)
        };
        for event in happened {
            if let (true, Event::Request(head, _) | Event::Opened(head)) = (self.reports_traces, &event) {
                let traced = |[parent, state]: &[Vec<u8>; 2]| ("traced", (head.id, bytes(parent), bytes(state)));
                head.trace.iter().try_for_each(|trace| events.append(traced(trace)))?;
            }
            match event {
                Event::Request(head, message) => {
                    let (id, method, authorization, peer, left_s) = read(head);
                    requests.append((id, method, authorization, peer, left_s, bytes(&message)))
                }
                Event::Opened(head) => events.append(("opened", read(head))),
                Event::Message(id, message) => events.append(("message", (id, bytes(&message)))),
                Event::HalfClosed(id) => events.append(("half_closed", (id,))),
                Event::Sent(id, count) => events.append(("sent", (id, count))),
                Event::Refused(id, method, problem) => events.append(("refused", (id, method, format!("{problem:?}")))),
                Event::Cancelled(id) => events.append(("cancelled", (id,))),
            }?;
        }
        Ok((events, requests))
    }

    fn reply(&mut self, replies: Vec<(CallId, Bytes)>) {
        for (id, message) in replies {
            self.inner().write(id, |session, context| {
                session.send(id, &[message.as_bytes()], context);
                session.finish(id, Status::default());
            });
        }
    }

    fn send(&mut self, id: CallId, messages: Vec<Bytes>) {
        let messages = Vec::from_iter(messages.iter().map(|message| message.as_bytes()));
        self.inner().write(id, |session, context| session.send(id, &messages, context));
    }

    fn finish(&mut self, id: CallId, code: u16, details: &str, retry_after_ms: Option<u64>) {
        self.inner().write(id, |session, _| session.finish(id, Status { code, details, retry_after_ms }));
    }

    fn pause(&mut self, id: CallId, paused: bool) {
        self.inner().write(id, |session, _| session.pause(id, paused));
    }

    fn flush(&mut self, py: Python) -> PyResult<()> {
        let server = self.inner();
        Ok(py.detach(|| server.flush())?)
    }

    fn stop_listening(&mut self) -> PyResult<()> {
        Ok(self.inner().stop_listening()?)
    }
}

#[pyfunction]
fn split<'py>(py: Python<'py>, message: &[u8]) -> PyResult<Option<Bound<'py, PyTuple>>> {
    let Some(envelope) = envelope::split(message).filter(|envelope| !envelope.tensors.is_empty()) else {
        return Ok(None);
    };
    let lengths = || envelope.tensors.iter().map(|tensor| tensor.len());
    let sizes = Vec::from_iter(lengths().flat_map(|length| (length as i64).to_ne_bytes()));
    let data = PyBytes::new_with(py, lengths().sum(), |mut rest| {
        envelope.tensors.iter().try_for_each(|tensor| std::io::Write::write_all(&mut rest, tensor))?;
        Ok(())
    })?;
    let parameters = PyTuple::new(py, envelope.parameters.iter().map(|entry| PyBytes::new(py, entry)))?;
    let parts = (PyBytes::new(py, &envelope.header), envelope.id, parameters, PyBytes::new(py, &sizes), data);
    parts.into_pyobject(py).map(Some)
}

#[pymodule]
fn _native(module: &Bound<PyModule>) -> PyResult<()> {
    module.add_class::<Server>()?;
    module.add_function(wrap_pyfunction!(split, module)?)
}

//! The gRPC transport of the Freshrank server: sockets, TLS, HTTP/2 and message framing. It knows no model.
//!
//! It starts no thread. Python's event loop watches one descriptor, calls [`server::Server::poll`] when that is
//! readable, and gets everything that has happened as a list of [`context::Event`]. So a call that is answered on the
//! loop's thread wakes no other.
//!
//! From the socket upwards: `socket` (TCP and TLS), `pipe` (the bytes in between), `session` (HTTP/2), `call` (one
//! gRPC call) and `framing` (its messages). `connection` joins a socket to a session, and `server` holds them all.

mod call;
mod connection;
pub mod context;
pub mod envelope;
pub mod framing;
pub mod headers;
mod meter;
pub mod pipe;
#[cfg(feature = "python")]
mod python;
pub mod server;
pub mod session;
pub mod socket;

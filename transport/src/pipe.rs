//! The bytes between a socket and its HTTP/2 session.
//!
//! The session reads and writes only memory, so all the calls of one poll share one system call each way.

use std::io;
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll};

use bytes::{Buf, BytesMut};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

/// Neither side adds to a buffer that holds this much.
pub const CAPACITY: usize = 256 << 10;

#[derive(Default)]
pub struct Buffers {
    pub incoming: BytesMut,
    pub outgoing: BytesMut,
}

/// It wakes nobody: whoever fills or empties a buffer polls the session next.
#[derive(Clone, Default)]
pub struct Pipe(Arc<Mutex<Buffers>>);

impl Pipe {
    pub fn buffers(&self) -> MutexGuard<'_, Buffers> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn free_unused_memory(&self) {
        let Buffers { incoming, outgoing } = &mut *self.buffers();
        for buffer in [incoming, outgoing].into_iter().filter(|buffer| buffer.is_empty()) {
            *buffer = BytesMut::new();
        }
    }
}

impl AsyncRead for Pipe {
    fn poll_read(self: Pin<&mut Self>, _: &mut Context, target: &mut ReadBuf) -> Poll<io::Result<()>> {
        let incoming = &mut self.buffers().incoming;
        if incoming.is_empty() {
            return Poll::Pending;
        }
        let count = incoming.len().min(target.remaining());
        target.put_slice(&incoming[..count]);
        incoming.advance(count);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Pipe {
    fn poll_write(self: Pin<&mut Self>, _: &mut Context, data: &[u8]) -> Poll<io::Result<usize>> {
        let outgoing = &mut self.buffers().outgoing;
        if outgoing.len() >= CAPACITY {
            return Poll::Pending;
        }
        let count = data.len().min(CAPACITY);
        outgoing.extend_from_slice(&data[..count]);
        Poll::Ready(Ok(count))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}

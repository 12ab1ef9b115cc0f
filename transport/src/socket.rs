//! One TCP connection, with or without TLS. Nothing here blocks.

use std::error::Error;
use std::io::{self, ErrorKind, Read, Write};
use std::net::Shutdown;
use std::sync::Arc;

use bytes::{Buf, BufMut, BytesMut};
use mio::net::TcpStream;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{RootCertStore, ServerConfig, ServerConnection};

/// Each argument is PEM. With `client_ca`, a caller must show a certificate that it signed.
pub fn tls_config(chain: &[u8], key: &[u8], client_ca: Option<&[u8]>) -> Result<Arc<ServerConfig>, Box<dyn Error>> {
    #[allow(deprecated)] // for its lack of post-quantum key exchange; the other provider takes minutes to build
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let verifier = match client_ca {
        None => WebPkiClientVerifier::no_client_auth(),
        Some(authorities) => {
            let mut roots = RootCertStore::empty();
            for authority in CertificateDer::pem_slice_iter(authorities) {
                roots.add(authority?)?;
            }
            WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone()).build()?
        }
    };
    let chain = CertificateDer::pem_slice_iter(chain).collect::<Result<_, _>>()?;
    let key = provider.key_provider.load_private_key(PrivateKeyDer::from_pem_slice(key)?)?;
    // The settings have matched the key to the chain. To do so again here would refuse an X.509 version 1 certificate.
    let identity = Arc::new(SingleCertAndKey::from(CertifiedKey::new(chain, key)));
    let builder = ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
    let mut config = builder.with_client_cert_verifier(verifier).with_cert_resolver(identity);
    config.alpn_protocols = vec![b"h2".to_vec()];
    Ok(config.into())
}

pub(crate) struct Socket {
    tcp: TcpStream,
    tls: Option<Box<ServerConnection>>,
    /// Readiness is reported once, so it is remembered until the socket has been read dry.
    pub readable: bool,
    pub hung_up: bool,
}

impl Socket {
    pub fn new(tcp: TcpStream, tls: Option<&Arc<ServerConfig>>) -> io::Result<Self> {
        tcp.set_nodelay(true)?;
        let tls = tls.map(|config| ServerConnection::new(config.clone())).transpose().map_err(io::Error::other)?;
        Ok(Self { tcp, tls: tls.map(Box::new), readable: true, hung_up: false })
    }

    /// Reads once, through `scratch`, and says whether anything came. The end of the connection is an error.
    pub fn read(&mut self, scratch: &mut [u8], incoming: &mut BytesMut) -> io::Result<bool> {
        let Some(count) = unless_blocked(self.tcp.read(scratch))? else {
            self.readable = false;
            return Ok(false);
        };
        if count == 0 {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        self.readable = count == scratch.len() || self.hung_up;
        let mut received = &scratch[..count];
        let Some(tls) = &mut self.tls else {
            incoming.extend_from_slice(received);
            return Ok(true);
        };
        while !received.is_empty() {
            tls.read_tls(&mut received)?;
            if let Err(error) = tls.process_new_packets() {
                // The alert tells the caller why. One that speaks no TLS would read it as a broken HTTP/2 frame.
                if !matches!(error, rustls::Error::InvalidMessage(_)) {
                    let _ = tls.write_tls(&mut self.tcp);
                }
                return Err(io::Error::other(error));
            }
            if unless_blocked(io::copy(&mut tls.reader(), &mut incoming.writer()))?.is_some() {
                return Err(ErrorKind::UnexpectedEof.into());
            }
        }
        Ok(true)
    }

    /// Writes as much as the socket takes, and says whether that was everything.
    pub fn write(&mut self, outgoing: &mut BytesMut) -> io::Result<bool> {
        let Some(tls) = &mut self.tls else {
            while !outgoing.is_empty() {
                let Some(count) = unless_blocked(self.tcp.write(outgoing))? else { return Ok(false) };
                outgoing.advance(count);
            }
            return Ok(true);
        };
        loop {
            let count = tls.writer().write(outgoing)?;
            outgoing.advance(count);
            if !tls.wants_write() {
                return Ok(outgoing.is_empty());
            }
            if unless_blocked(tls.write_tls(&mut self.tcp))?.is_none() {
                return Ok(false);
            }
        }
    }

    pub fn close_for_writing(&mut self) -> io::Result<()> {
        if let Some(tls) = &mut self.tls {
            tls.send_close_notify();
            unless_blocked(tls.write_tls(&mut self.tcp))?;
        }
        self.tcp.shutdown(Shutdown::Write)
    }
}

fn unless_blocked<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
        other => other.map(Some),
    }
}

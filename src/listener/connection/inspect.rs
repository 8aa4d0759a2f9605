//! Looks at a connection's first bytes, as Envoy's `tls_inspector` does.

use std::io;

use rustls::server::Acceptor;

use super::read_ahead::Socket;
use crate::peer::Hello;

const TLS_HANDSHAKE_RECORD: u8 = 22;
/// The largest ClientHello that rustls takes, and room for its records' headers.
const MAX_BYTES: usize = 72 << 10;

/// The ClientHello, or `None` if the peer sent something else. The bytes can still be read.
///
/// Cancel-safe: whatever has arrived stays in the socket's read-ahead.
pub(super) async fn client_hello(socket: &mut Socket) -> io::Result<Option<Hello>> {
    let (mut parser, mut parsed) = (Acceptor::default(), 0);
    while parsed < MAX_BYTES {
        let bytes = socket.read_ahead().await?;
        if bytes.first() != Some(&TLS_HANDSHAKE_RECORD) {
            break;
        }
        while parsed < bytes.len() {
            match (parser.read_tls(&mut &bytes[parsed..]), parser.accept()) {
                (_, Ok(Some(accepted))) => {
                    let hello = accepted.client_hello();
                    let protocols = hello
                        .alpn()
                        .into_iter()
                        .flatten()
                        .filter_map(|name| str::from_utf8(name).ok());
                    return Ok(Some(Hello {
                        server_name: hello.server_name().map(str::to_ascii_lowercase),
                        protocols: protocols.map(str::to_owned).collect(),
                    }));
                }
                (Ok(count @ 1..), Ok(None)) => parsed += count,
                _ => return Ok(None),
            }
        }
    }
    Ok(None)
}

/// What was learnt from a connection's first bytes.
#[derive(Clone)]
pub(super) enum Inspected {
    /// The Listener asked for no inspection.
    NotAsked,
    Plaintext,
    Tls(Box<Hello>),
}

impl Inspected {
    pub(super) fn was_asked(&self) -> bool {
        !matches!(self, Self::NotAsked)
    }

    pub(super) fn hello(&self) -> Option<&Hello> {
        match self {
            Self::Tls(hello) => Some(hello),
            Self::NotAsked | Self::Plaintext => None,
        }
    }
}

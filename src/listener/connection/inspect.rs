//! Looks at a connection's first bytes, as Envoy's `tls_inspector` does.

use std::io;

use rustls::server::{Acceptor, ClientHello};

use super::read_ahead::Socket;
use crate::listener::open::Inspected;
use crate::peer::Hello;

const TLS_HANDSHAKE_RECORD: u8 = 22;
/// The largest ClientHello that rustls takes, and room for its records' headers.
const MAX_BYTES: usize = 72 << 10;

/// Finds the ClientHello, if that is what the peer sends first. The bytes can still be read.
///
/// Cancel-safe: whatever has arrived stays in the socket's read-ahead.
pub(super) async fn first_bytes(socket: &mut Socket) -> io::Result<Inspected> {
    let mut parser = Acceptor::default();
    let mut parsed = 0;
    while parsed < MAX_BYTES {
        let bytes = socket.read_ahead().await?;
        if bytes.first() != Some(&TLS_HANDSHAKE_RECORD) {
            break;
        }
        // rustls takes a few kilobytes at a time.
        while parsed < bytes.len() {
            let taken = parser.read_tls(&mut &bytes[parsed..]);
            match (taken, parser.accept()) {
                (_, Ok(Some(accepted))) => {
                    return Ok(Inspected::Tls(facts_of(&accepted.client_hello()).into()));
                }
                (Ok(count @ 1..), Ok(None)) => parsed += count,
                _ => return Ok(Inspected::Plaintext),
            }
        }
    }
    Ok(Inspected::Plaintext)
}

fn facts_of(hello: &ClientHello<'_>) -> Hello {
    let offered = hello.alpn().into_iter().flatten();
    let protocols = offered.filter_map(|name| str::from_utf8(name).ok());
    Hello {
        server_name: hello.server_name().map(str::to_ascii_lowercase),
        protocols: protocols.map(str::to_owned).collect(),
    }
}

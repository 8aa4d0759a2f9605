//! A TCP stream whose first bytes can be looked at and still be read.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};

use tokio::io::{AsyncRead, AsyncReadExt, ReadBuf};
use tokio::net::TcpStream;
use tonic::transport::server::{Connected, TcpConnectInfo};

use super::info::tcp_info;
use crate::peer::Addresses;

pub(super) struct Socket {
    pub(super) addresses: Addresses,
    stream: TcpStream,
    ahead: Vec<u8>,
}

impl Socket {
    pub(super) fn new(stream: TcpStream, addresses: Addresses) -> Self {
        Self { addresses, stream, ahead: Vec::new() }
    }

    /// Waits for more bytes, and gives all that have arrived. Cancel-safe.
    pub(super) async fn read_ahead(&mut self) -> io::Result<&[u8]> {
        self.ahead.reserve(2048);
        match self.stream.read_buf(&mut self.ahead).await? {
            0 => Err(io::ErrorKind::UnexpectedEof.into()),
            _ => Ok(&self.ahead),
        }
    }
}

impl AsyncRead for Socket {
    #[inline]
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        if self.ahead.is_empty() {
            return Pin::new(&mut self.stream).poll_read(cx, buf);
        }
        let (now, later) = self.ahead.split_at(self.ahead.len().min(buf.remaining()));
        buf.put_slice(now);
        self.ahead = later.to_vec();
        Poll::Ready(Ok(()))
    }
}

crate::forward::async_write!(Socket => stream);

impl Connected for Socket {
    type ConnectInfo = TcpConnectInfo;

    fn connect_info(&self) -> TcpConnectInfo {
        tcp_info(&self.addresses)
    }
}

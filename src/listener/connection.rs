//! An established connection, whose I/O obeys the deadlines of its handshake and its drain.

use std::fmt;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::{Instant, Sleep};
use tonic::transport::server::{Connected, TcpConnectInfo};

use super::ConnectionInfo;
use super::Phase;
use super::admission::timed_out;
use super::info::tcp_info;
use super::read_ahead::Socket;
use super::shared::Slot;
use super::tracked::Tracked;
use crate::peer::Principal;

/// The client's magic string, and the header of its SETTINGS frame.
const HTTP2_PREFACE_BYTES: usize = 24 + 9;

/// Past this, writes go to the socket, so that a peer that does not read holds them back.
const MAX_HELD_BYTES: usize = 1024;

/// A connection that has been matched to a filter chain. Reads and writes go through TLS if it has any.
///
/// Its I/O fails at the drain deadline. It also fails **at once** when an update means that the
/// connection would now be refused, or changes its TLS settings, unless the owner has called
/// [`take_over_drain`](Self::take_over_drain).
pub struct Connection {
    io: Io,
    info: ConnectionInfo,
    preface: Option<Box<Preface>>,
    /// hyper writes its SETTINGS before it reads anything. If the client's preface has already
    /// arrived, they are held here to go out in one segment with the answers to it.
    held: Option<Vec<u8>>,
    // After `io`, so that the descriptor is closed before its slot is free.
    registration: Registration,
}

pub(super) enum Io {
    Plain(Socket),
    Tls(Box<tokio_rustls::server::TlsStream<Socket>>),
}

/// Keeps a connection known to the listener.
pub(super) struct Registration {
    pub(super) tracked: Arc<Tracked>,
    pub(super) _open: Slot,
}

impl Drop for Registration {
    fn drop(&mut self) {
        self.tracked.shared.deregister(&self.tracked);
        self.tracked.drain.finish();
    }
}

/// The last part of the handshake, which hyper reads but sets no deadline for.
struct Preface {
    missing: usize,
    deadline: Instant,
    timer: Option<Pin<Box<Sleep>>>,
    _handshaking: Slot,
}

macro_rules! with_io {
    ($io:expr, $stream:ident => $call:expr) => {
        match &mut $io {
            Io::Plain(socket) => {
                let $stream = Pin::new(socket);
                $call
            }
            Io::Tls(tls) => {
                let $stream = Pin::new(&mut **tls);
                $call
            }
        }
    };
}

impl Connection {
    pub(super) fn new(
        io: Io,
        principal: Option<Principal>,
        registration: Registration,
        handshaking: Slot,
        deadline: Instant,
    ) -> Self {
        let tls = match &io {
            Io::Plain(_) => None,
            Io::Tls(stream) => Some(Box::new(stream.connect_info())),
        };
        let tracked = registration.tracked.clone();
        tracked.drain.is_corked.store(tracked.terms.is_xds_server, Ordering::Relaxed);
        let preface =
            || Box::new(Preface { missing: HTTP2_PREFACE_BYTES, deadline, timer: None, _handshaking: handshaking });
        Self {
            io,
            preface: tracked.terms.is_xds_server.then(preface),
            held: tracked.terms.is_xds_server.then(|| Vec::with_capacity(MAX_HELD_BYTES / 4)),
            info: ConnectionInfo::new(tracked, principal, tls),
            registration,
        }
    }

    /// Its chain, addresses and peer, and whether it is draining.
    pub fn info(&self) -> &ConnectionInfo {
        &self.info
    }

    /// Promises that the caller will await [`ConnectionInfo::draining`] and then start no new work
    /// on the connection. In return its I/O fails only at the drain deadline, so that work which
    /// has begun can finish even if the Listener is deleted.
    pub fn take_over_drain(&self) {
        self.registration.tracked.drains_gracefully.store(true, Ordering::SeqCst);
    }

    #[inline]
    fn check_open(&self) -> io::Result<()> {
        match self.registration.tracked.drain.phase() {
            Phase::Closed => {
                Err(io::Error::new(io::ErrorKind::ConnectionAborted, "the xDS listener drained the connection"))
            }
            _ => Ok(()),
        }
    }

    #[inline]
    fn poll_output<T>(
        &mut self,
        cx: &mut Context<'_>,
        write: impl FnOnce(&mut Io, &mut Context<'_>) -> Poll<io::Result<T>>,
    ) -> Poll<io::Result<T>> {
        self.check_open()?;
        let written = write(&mut self.io, cx);
        let drain = &self.registration.tracked.drain;
        drain.is_write_blocked.store(written.is_pending(), Ordering::Relaxed);
        if written.is_pending() {
            drain.writer.register(cx.waker());
            self.check_open()?;
        }
        written
    }

    /// Says whether `bufs` are now held. If not, nothing is, and they can be written.
    #[inline]
    fn poll_hold(&mut self, cx: &mut Context<'_>, bufs: &[IoSlice<'_>]) -> Poll<io::Result<bool>> {
        match &mut self.held {
            None => Poll::Ready(Ok(false)),
            Some(held) if held.len() + length(bufs) <= MAX_HELD_BYTES => {
                bufs.iter().for_each(|buf| held.extend_from_slice(buf));
                Poll::Ready(Ok(true))
            }
            Some(_) => self.poll_release(cx).map_ok(|()| false),
        }
    }

    /// Sends what is held, and holds nothing from then on.
    fn poll_release(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        while let Some(mut held) = self.held.take().filter(|held| !held.is_empty()) {
            self.registration.tracked.drain.is_corked.store(false, Ordering::Relaxed);
            let written = self.poll_output(cx, |io, cx| with_io!(*io, io => io.poll_write(cx, &held)));
            match written? {
                Poll::Ready(0) => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                Poll::Ready(count) => self.held = Some(held.split_off(count)),
                Poll::Pending => {
                    self.held = Some(held);
                    return Poll::Pending;
                }
            }
        }
        self.poll_output(cx, |io, cx| with_io!(*io, io => io.poll_flush(cx)))
    }

    fn poll_preface(&mut self, cx: &mut Context<'_>, read: Option<usize>) -> io::Result<()> {
        let Some(preface) = &mut self.preface else { return Ok(()) };
        match read {
            Some(count) if count >= preface.missing => self.preface = None,
            Some(count) => preface.missing -= count,
            None => {
                let timer = preface.timer.get_or_insert_with(|| Box::pin(tokio::time::sleep_until(preface.deadline)));
                if timer.as_mut().poll(cx).is_ready() {
                    let (tracked, error) = (&self.registration.tracked, timed_out("the HTTP/2 preface"));
                    tracked.shared.handshake_failed(tracked.addresses.remote, Some(&tracked.chain_name), &error);
                    return Err(error);
                }
            }
        }
        Ok(())
    }
}

fn length(bufs: &[IoSlice<'_>]) -> usize {
    bufs.iter().map(|buf| buf.len()).sum()
}

impl AsyncRead for Connection {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        self.check_open()?;
        let before = buf.filled().len();
        let is_opening = self.preface.is_some();
        let read = match &mut self.io {
            // h2 asks for the magic string alone, which would take a system call of its own.
            Io::Plain(socket) if is_opening => socket.poll_read_with_more(cx, buf),
            io => with_io!(*io, io => io.poll_read(cx, buf)),
        };
        self.poll_preface(cx, read.is_ready().then(|| buf.filled().len() - before))?;
        if read.is_pending() {
            if self.preface.is_some() {
                // The client may be waiting for us. If this has to wait too, the task is woken for it.
                let _ = self.poll_release(cx)?;
            }
            self.registration.tracked.drain.reader.register(cx.waker());
            self.check_open()?;
        }
        read
    }
}

impl AsyncWrite for Connection {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        if ready!(self.poll_hold(cx, &[IoSlice::new(buf)]))? {
            return Poll::Ready(Ok(buf.len()));
        }
        self.poll_output(cx, |io, cx| with_io!(*io, io => io.poll_write(cx, buf)))
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        if ready!(self.poll_hold(cx, bufs))? {
            return Poll::Ready(Ok(length(bufs)));
        }
        self.poll_output(cx, |io, cx| with_io!(*io, io => io.poll_write_vectored(cx, bufs)))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let holds_on = self.held.is_some() && self.registration.tracked.drain.is_corked.load(Ordering::Relaxed);
        if holds_on { Poll::Ready(Ok(())) } else { self.poll_release(cx) }
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_release(cx))?;
        self.poll_output(cx, |io, cx| with_io!(*io, io => io.poll_shutdown(cx)))
    }
}

/// Makes `Request::remote_addr` and `Request::local_addr` work under a plain tonic server.
impl Connected for Connection {
    type ConnectInfo = TcpConnectInfo;

    fn connect_info(&self) -> TcpConnectInfo {
        tcp_info(&self.registration.tracked.addresses)
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Connection").field(&self.info).finish()
    }
}

//! HTTP/2 by hand, for clients that no library would agree to be.

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::{Dial, promptly};

pub(crate) const DATA: u8 = 0;
pub(crate) const HEADERS: u8 = 1;
pub(crate) const RST_STREAM: u8 = 3;
pub(crate) const SETTINGS: u8 = 4;
pub(crate) const PING: u8 = 6;
pub(crate) const GOAWAY: u8 = 7;
pub(crate) const WINDOW_UPDATE: u8 = 8;
pub(crate) const END_OR_ACK: u8 = 1;
/// The client's 24 fixed bytes, and then an empty SETTINGS frame.
pub(crate) const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0";

#[derive(Debug)]
pub(crate) struct Frame {
    pub(crate) kind: u8,
    pub(crate) flags: u8,
    pub(crate) stream: u32,
    pub(crate) payload: Vec<u8>,
}

impl Frame {
    /// The big-endian number at this offset.
    pub(crate) fn word(&self, at: usize) -> u32 {
        u32::from_be_bytes(self.payload[at..at + 4].try_into().unwrap())
    }
}

/// It answers nothing unless it is told to.
pub(crate) struct Frames(pub(crate) TcpStream);

pub(crate) fn frame(kind: u8, flags: u8, stream: u32, payload: &[u8]) -> Vec<u8> {
    [
        &(payload.len() as u32).to_be_bytes()[1..],
        &[kind, flags],
        &stream.to_be_bytes(),
        payload,
    ]
    .concat()
}

/// A request's HEADERS frame, every field a literal.
pub(crate) fn headers(stream: u32, path: &str, extra: &[(&str, &str)]) -> Vec<u8> {
    const END_HEADERS: u8 = 4;
    let mut fields = vec![(":method", "POST"), (":scheme", "http"), (":path", path)];
    fields.extend_from_slice(extra);
    fields.push(("content-type", "application/grpc"));

    let mut block: Vec<u8> = Vec::new();
    for (name, value) in fields {
        // In HPACK, 0 begins a literal field that is not indexed.
        block.push(0);
        block.push(name.len() as u8);
        block.extend_from_slice(name.as_bytes());
        block.push(value.len() as u8);
        block.extend_from_slice(value.as_bytes());
    }
    frame(HEADERS, END_HEADERS, stream, &block)
}

impl Frames {
    pub(crate) async fn connect(dial: &Dial) -> Self {
        let mut frames = Self(dial.tcp().await.unwrap());
        frames.send(PREFACE).await;
        frames.next_of(SETTINGS).await.unwrap();
        frames
    }

    pub(crate) async fn send(&mut self, bytes: &[u8]) {
        self.0.write_all(bytes).await.unwrap();
    }

    /// Starts a call and sends an empty message.
    pub(crate) async fn start(
        &mut self,
        stream: u32,
        path: &str,
        extra: &[(&str, &str)],
        is_last: bool,
    ) {
        let head = headers(stream, path, extra);
        let message = frame(DATA, is_last.into(), stream, &[0; 5]);
        self.send(&[head, message].concat()).await;
    }

    /// `None` once the connection is closed.
    pub(crate) async fn next(&mut self) -> Option<Frame> {
        let mut head = [0; 9];
        self.0.read_exact(&mut head).await.ok()?;
        let length = u32::from_be_bytes([0, head[0], head[1], head[2]]);
        let mut payload = vec![0; length as usize];
        self.0.read_exact(&mut payload).await.ok()?;
        Some(Frame {
            kind: head[3],
            flags: head[4],
            stream: u32::from_be_bytes(head[5..].try_into().unwrap()),
            payload,
        })
    }

    pub(crate) async fn next_of(&mut self, kind: u8) -> Option<Frame> {
        loop {
            let frame = self.next().await?;
            if frame.kind == kind {
                return Some(frame);
            }
        }
    }

    /// Waits until the server has read all that was sent, and gives the frames that it sent
    /// meanwhile.
    pub(crate) async fn round_trip(&mut self) -> Vec<Frame> {
        self.send(&frame(PING, 0, 0, &[0; 8])).await;
        let mut frames = Vec::new();
        loop {
            match self.next().await.expect("the connection is open") {
                Frame {
                    kind: PING,
                    flags: END_OR_ACK,
                    ..
                } => return frames,
                frame => frames.push(frame),
            }
        }
    }

    /// Whether a handler answers the call: a refusal ends the stream with no DATA.
    pub(crate) async fn is_served(&mut self, stream: u32) -> bool {
        while let Some(frame) = self.next().await {
            if frame.stream == stream && (frame.kind != HEADERS || frame.flags & END_OR_ACK != 0) {
                return frame.kind == DATA;
            }
        }
        false
    }

    pub(crate) async fn closed(&mut self) {
        promptly(async { while self.next().await.is_some() {} }).await;
    }
}

/// Waits until the peer closes, and gives whatever it sent first.
pub(crate) async fn rest_of(mut stream: impl tokio::io::AsyncRead + Unpin) -> Vec<u8> {
    let mut bytes = Vec::new();
    let _ = promptly(stream.read_to_end(&mut bytes)).await;
    bytes
}

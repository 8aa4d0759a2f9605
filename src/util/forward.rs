//! Boilerplate for I/O wrappers.

/// Implements `AsyncWrite`, vectored writes included, through one of the type's fields.
macro_rules! async_write {
    ($wrapper:ty => $field:tt) => {
        const _: () = {
            use std::io::{IoSlice, Result};
            use std::pin::Pin;
            use std::task::{Context, Poll};

            impl tokio::io::AsyncWrite for $wrapper {
                fn poll_write(
                    mut self: Pin<&mut Self>,
                    cx: &mut Context<'_>,
                    buf: &[u8],
                ) -> Poll<Result<usize>> {
                    Pin::new(&mut self.$field).poll_write(cx, buf)
                }

                fn poll_write_vectored(
                    mut self: Pin<&mut Self>,
                    cx: &mut Context<'_>,
                    bufs: &[IoSlice<'_>],
                ) -> Poll<Result<usize>> {
                    Pin::new(&mut self.$field).poll_write_vectored(cx, bufs)
                }

                fn is_write_vectored(&self) -> bool {
                    self.$field.is_write_vectored()
                }

                fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
                    Pin::new(&mut self.$field).poll_flush(cx)
                }

                fn poll_shutdown(
                    mut self: Pin<&mut Self>,
                    cx: &mut Context<'_>,
                ) -> Poll<Result<()>> {
                    Pin::new(&mut self.$field).poll_shutdown(cx)
                }
            }
        };
    };
}
pub(crate) use async_write;

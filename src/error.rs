//! The crate's one error type.

use std::fmt;
use std::sync::Arc;

use crate::util::file::FileError;
use crate::util::text;

/// An error of any type, as tower services return it.
pub(crate) type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// What went wrong, written for an operator.
///
/// The text is a single line with control characters escaped, whoever supplied its parts, so it is
/// safe to log. Its wording may change between releases: match on [`Error::kind`].
#[derive(Clone, Debug, Eq)]
pub struct Error {
    kind: ErrorKind,
    message: Arc<str>,
    /// The version of the resource that this error rejects, if it does.
    rejected_version: Option<Arc<str>>,
}

/// The broad cause of an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The bootstrap is missing or unusable.
    Bootstrap,
    /// A resource failed validation. The text is that of the NACK.
    InvalidResource,
    /// A resource does not exist, or was deleted.
    NotFound,
    /// The control plane refuses to give this node a resource.
    PermissionDenied,
    /// The control plane cannot be reached, or did not answer in time.
    Unavailable,
    /// The Listener resource is for another address, or for clients.
    AddressMismatch,
    /// A certificate, key or trust bundle is unusable.
    Certificate,
    /// A file cannot be read, or is not in the expected format.
    File,
    /// A socket operation failed.
    Socket,
    /// An option has a value that cannot work.
    Usage,
    /// The listener has shut down.
    Closed,
}

impl Error {
    /// Makes an error, for [`XdsClient`](crate::XdsClient) and
    /// [`CertificateProvider`](crate::CertificateProvider) implementations.
    pub fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        let message = text::one_line(&message.to_string()).into();
        Self {
            kind,
            message,
            rejected_version: None,
        }
    }

    /// The broad cause.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// Puts `subject` in front of the text.
    pub(crate) fn about(&self, subject: impl fmt::Display) -> Self {
        let rejected_version = self.rejected_version.clone();
        Self {
            rejected_version,
            ..Self::new(self.kind, format_args!("{subject}: {self}"))
        }
    }

    pub(crate) fn rejecting(self, version: &str) -> Self {
        Self {
            rejected_version: Some(version.into()),
            ..self
        }
    }

    pub(crate) fn rejects(&self, version: &str) -> bool {
        self.rejected_version.as_deref() == Some(version)
    }
}

/// By what a caller can see.
impl PartialEq for Error {
    fn eq(&self, other: &Self) -> bool {
        let Self {
            kind,
            message,
            rejected_version: _,
        } = self;
        *kind == other.kind && *message == other.message
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

impl From<FileError> for Error {
    fn from(error: FileError) -> Self {
        Self::new(ErrorKind::File, error)
    }
}

/// An error and its sources on one line. hyper's and tonic's errors hide the cause in the sources.
pub(crate) fn with_sources(error: &dyn std::error::Error) -> String {
    let mut line = error.to_string();
    for source in std::iter::successors(error.source(), |e| e.source()) {
        let cause = source.to_string();
        if !line.contains(&cause) {
            line = format!("{line}: {cause}");
        }
    }
    line
}

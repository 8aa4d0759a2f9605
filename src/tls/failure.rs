//! Why a handshake failed, in words that say what to change.

use std::io;
use std::sync::Arc;

use rustls::{CertificateError, InvalidMessage, OtherError, PeerMisbehaved};

use super::error;
use crate::error::Error;

/// Carries our own reason through rustls, for [`explained`] to find.
pub(super) fn distrusted(cause: Error) -> rustls::Error {
    CertificateError::Other(OtherError(Arc::new(cause))).into()
}

/// The errors that have a TLS alert of their own keep it.
pub(super) fn from_webpki(cause: webpki::Error) -> rustls::Error {
    let advice = match cause {
        webpki::Error::UnknownIssuer => return CertificateError::UnknownIssuer.into(),
        webpki::Error::InvalidSignatureForPublicKey => {
            return CertificateError::BadSignature.into();
        }
        webpki::Error::CertExpired { time, not_after } => {
            return CertificateError::ExpiredContext { time, not_after }.into();
        }
        webpki::Error::CertNotValidYet { time, not_before } => {
            return CertificateError::NotValidYetContext { time, not_before }.into();
        }
        webpki::Error::CaUsedAsEndEntity => {
            "the peer's certificate is an authority's; issue it with CA:FALSE, or list it among \
             the roots"
        }
        webpki::Error::UnsupportedCertVersion => {
            "a certificate of the peer's is X.509 version 1; issue it again with a subjectAltName"
        }
        webpki::Error::UnsupportedCriticalExtension => {
            "a certificate of the peer's has a critical extension that is not supported, such as \
             a policy; issue it with that extension not critical"
        }
        webpki::Error::NameConstraintViolation => {
            "a name breaks an authority's constraints, or they are of a kind that is not \
             supported: on email addresses, on subjects, or on URIs in an intermediate; list that \
             intermediate among the roots, or constrain DNS names instead"
        }
        webpki::Error::EndEntityUsedAsCa => "an intermediate is not a certificate authority",
        webpki::Error::PathLenConstraintViolated => {
            "an intermediate's path length allows fewer intermediates below it"
        }
        _ => "the peer's certificates cannot be verified",
    };
    distrusted(error(format_args!("{advice} ({cause})")))
}

/// Rewords the error of a handshake, where rustls's own words would not help.
pub(crate) fn explained(failure: io::Error) -> io::Error {
    let inner = failure.get_ref();
    let Some(cause) = inner.and_then(|cause| cause.downcast_ref::<rustls::Error>()) else {
        return failure;
    };
    let text = match cause {
        rustls::Error::InvalidCertificate(CertificateError::Other(OtherError(cause))) => {
            format!("invalid peer certificate: {cause}")
        }
        rustls::Error::InvalidCertificate(CertificateError::UnknownIssuer) => {
            format!(
                "{cause}; it leads to no trusted root, or the peer did not send its \
                intermediates"
            )
        }
        rustls::Error::InvalidMessage(InvalidMessage::InvalidServerName)
        | rustls::Error::PeerMisbehaved(PeerMisbehaved::ServerNameMustContainOneHostName) => {
            "the client's server name (SNI) is not a DNS name: it has a port, an escape or a last \
             label that is a number; set the client's TLS server name to a plain host name"
                .to_owned()
        }
        _ => return failure,
    };
    io::Error::new(failure.kind(), text)
}

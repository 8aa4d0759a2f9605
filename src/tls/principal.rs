//! Reads names and dates from certificates.

use std::fmt::Write;
use std::time::SystemTime;

use x509_cert::Certificate;
use x509_cert::der::Decode;
use x509_cert::ext::pkix::SubjectAltName;
use x509_cert::ext::pkix::name::GeneralName;

use super::{error, spiffe};
use crate::Error;
use crate::peer::Principal;

/// A certificate that cannot be read is an error: as an anonymous peer it could escape a DENY rule.
pub(crate) fn principal_of(der: &[u8]) -> Result<Principal, Error> {
    let certificate = Certificate::from_der(der).map_err(unreadable)?;
    let certificate = certificate.tbs_certificate();
    let (mut uris, mut dns_names) = (Vec::new(), Vec::new());
    let alternatives = certificate.get_extension::<SubjectAltName>().map_err(unreadable)?;
    for name in alternatives.into_iter().flat_map(|(_critical, names)| names.0) {
        match name {
            GeneralName::UniformResourceIdentifier(uri) => uris.push(uri.as_str().to_owned()),
            GeneralName::DnsName(name) => dns_names.push(name.as_str().to_owned()),
            _ => {}
        }
    }
    let spiffe_id = match &uris[..] {
        [only] if spiffe::trust_domain(only).is_some() => Some(only.clone()),
        _ => None,
    };
    let mut names = if uris.is_empty() { dns_names } else { uris };
    if names.is_empty() {
        // `to_string` would panic on a name that cannot be encoded.
        let mut subject = String::new();
        write!(subject, "{}", certificate.subject()).map_err(unreadable)?;
        names.push(subject);
    }
    Ok(Principal { names, spiffe_id })
}

pub(super) fn expiry_of(der: &[u8]) -> Result<SystemTime, Error> {
    let certificate = Certificate::from_der(der).map_err(unreadable)?;
    Ok(certificate.tbs_certificate().validity().not_after.to_system_time())
}

fn unreadable(cause: impl std::fmt::Display) -> Error {
    error(format_args!("the certificate cannot be read: {cause}"))
}

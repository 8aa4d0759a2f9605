//! Reads names and dates from certificates.

use std::fmt::Write;
use std::sync::Arc;
use std::time::SystemTime;

use rustls::SupportedCipherSuite;
use rustls::crypto::CryptoProvider;
use rustls::crypto::hash::HashAlgorithm;
use rustls::pki_types::CertificateDer;
use x509_cert::Certificate;
use x509_cert::der::Decode;
use x509_cert::ext::pkix::SubjectAltName;
use x509_cert::ext::pkix::name::GeneralName;

use super::{ServerTls, error, spiffe};
use crate::Error;
use crate::peer::{ClientCertificate, Principal};

/// The names in a certificate.
pub(super) struct Names {
    subject: String,
    issuer: String,
    pub(super) uris: Vec<String>,
    dns_names: Vec<String>,
}

impl Names {
    /// A certificate that cannot be read is an error: as an anonymous peer it could escape a DENY rule.
    pub(super) fn of(der: &[u8]) -> Result<Self, Error> {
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
        // `to_string` would panic on a name that cannot be encoded.
        let (mut subject, mut issuer) = (String::new(), String::new());
        write!(subject, "{}", certificate.subject()).map_err(unreadable)?;
        write!(issuer, "{}", certificate.issuer()).map_err(unreadable)?;
        Ok(Self { subject, issuer, uris, dns_names })
    }

    pub(super) fn spiffe_id(&self) -> Option<&str> {
        match &self.uris[..] {
            [only] if spiffe::trust_domain(only).is_some() => Some(only),
            _ => None,
        }
    }
}

/// Who presented `chain` in a handshake with `server`.
pub(crate) fn principal_of(chain: Arc<Vec<CertificateDer<'static>>>, server: &ServerTls) -> Result<Principal, Error> {
    let Some(leaf) = chain.first() else { return Ok(Principal::anonymous()) };
    let found = Names::of(leaf)?;
    let spiffe_id = found.spiffe_id().map(str::to_owned);
    let Names { subject, issuer, uris, dns_names } = found;
    let names = match (&uris[..], &dns_names[..]) {
        ([], []) => vec![subject.clone()],
        ([], _) => dns_names.clone(),
        _ => uris.clone(),
    };
    let sha256 = sha256(server.config.crypto_provider(), leaf);
    let certificate =
        ClientCertificate { chain, sha256, subject, issuer, uris, dns_names, presented_to: server.uris.clone() };
    Ok(Principal { names, spiffe_id, certificate: Some(certificate.into()) })
}

/// rustls offers hashing only through a cipher suite. Empty if none of the provider's uses SHA-256.
fn sha256(crypto: &CryptoProvider, bytes: &[u8]) -> Vec<u8> {
    let mut hashes = crypto.cipher_suites.iter().map(|suite| match suite {
        SupportedCipherSuite::Tls12(suite) => suite.common.hash_provider,
        SupportedCipherSuite::Tls13(suite) => suite.common.hash_provider,
    });
    let hash = hashes.find(|hash| hash.algorithm() == HashAlgorithm::SHA256);
    hash.map(|hash| hash.hash(bytes).as_ref().to_vec()).unwrap_or_default()
}

pub(super) fn expiry_of(der: &[u8]) -> Result<SystemTime, Error> {
    let certificate = Certificate::from_der(der).map_err(unreadable)?;
    Ok(certificate.tbs_certificate().validity().not_after.to_system_time())
}

fn unreadable(cause: impl std::fmt::Display) -> Error {
    error(format_args!("the certificate cannot be read: {cause}"))
}

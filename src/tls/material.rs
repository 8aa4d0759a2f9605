//! What a certificate provider supplies.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::time::SystemTime;

use rustls::RootCertStore;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::{self, PemObject};
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::CertifiedKey;

use super::{error, principal, spiffe};
use crate::Error;

/// A certificate chain and its private key. Cloning is cheap.
#[derive(Clone, PartialEq, Eq)]
pub struct Identity(Arc<Pair>);

#[derive(PartialEq, Eq)]
struct Pair {
    chain: Vec<CertificateDer<'static>>,
    key: PrivateKeyDer<'static>,
    expiry: SystemTime,
}

impl Identity {
    /// Reads a chain, leaf first, and a PKCS#1, PKCS#8 or SEC1 key.
    pub fn from_pem(chain: &str, key: &str) -> Result<Self, Error> {
        let chain = certificates(chain)?;
        let expiry = principal::expiry_of(&chain[0])?;
        // The parser's own errors can quote the file.
        let key = PrivateKeyDer::from_pem_slice(unindented(key).as_bytes())
            .map_err(|_| error("found no unencrypted PKCS#1, PKCS#8 or SEC1 private key in PEM form"))?;
        Ok(Self(Arc::new(Pair { chain, key, expiry })))
    }

    /// When the leaf certificate expires.
    pub fn expiry(&self) -> SystemTime {
        self.0.expiry
    }

    pub(super) fn uris(&self) -> Result<Vec<String>, Error> {
        Ok(principal::Names::of(&self.0.chain[0])?.uris)
    }

    /// Fails if the key does not fit the certificate.
    pub(super) fn certified_key(&self, crypto: &CryptoProvider) -> Result<CertifiedKey, Error> {
        CertifiedKey::from_der(self.0.chain.clone(), self.0.key.clone_key(), crypto).map_err(|cause| match cause {
            rustls::Error::InconsistentKeys(_) => error("the private key does not belong to the certificate"),
            cause => error(cause),
        })
    }
}

impl fmt::Debug for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Identity").field("expiry", &self.0.expiry).finish_non_exhaustive()
    }
}

/// The certificate authorities that a peer's certificate must lead to. Cloning is cheap.
#[derive(Clone, Debug)]
pub struct Roots(pub(super) Arc<Trust<Arc<RootCertStore>>>);

/// A set of roots, or something made from one, for every peer or for each SPIFFE trust domain.
#[derive(Debug)]
pub(super) enum Trust<T> {
    Everyone(T),
    Domains(BTreeMap<String, T>),
}

impl Roots {
    /// Reads one or more certificates.
    pub fn from_pem(roots: &str) -> Result<Self, Error> {
        Ok(Self(Arc::new(Trust::Everyone(root_store(certificates(roots)?)?))))
    }

    /// Reads a SPIFFE bundle map (gRFC A87). A peer must then have a SPIFFE ID, and only the roots
    /// of its own trust domain count.
    pub fn from_spiffe_bundle_map(json: &str) -> Result<Self, Error> {
        let mut domains = BTreeMap::new();
        for (domain, roots) in spiffe::parse_bundle_map(json).map_err(error)? {
            if !roots.is_empty() {
                let store = root_store(roots).map_err(|e| e.about(format_args!("trust_domains.{domain}")))?;
                domains.insert(domain, store);
            }
        }
        Ok(Self(Arc::new(Trust::Domains(domains))))
    }

    pub(super) fn of_system() -> Result<Self, Error> {
        let found = rustls_native_certs::load_native_certs();
        let mut store = RootCertStore::empty();
        store.add_parsable_certificates(found.certs);
        if store.is_empty() {
            return Err(error(format_args!("found no system root certificates {:?}", found.errors)));
        }
        Ok(Self(Arc::new(Trust::Everyone(Arc::new(store)))))
    }
}

impl<T> Trust<T> {
    pub(super) fn try_map<U, E>(&self, convert: impl Fn(&T) -> Result<U, E>) -> Result<Trust<U>, E> {
        Ok(match self {
            Self::Everyone(roots) => Trust::Everyone(convert(roots)?),
            Self::Domains(domains) => {
                let converted = domains.iter().map(|(domain, roots)| Ok((domain.clone(), convert(roots)?)));
                Trust::Domains(converted.collect::<Result<_, E>>()?)
            }
        })
    }

    /// The entry that applies to a peer's leaf certificate.
    pub(super) fn select(&self, leaf: &CertificateDer<'_>) -> Result<&T, rustls::Error> {
        let domains = match self {
            Self::Everyone(roots) => return Ok(roots),
            Self::Domains(domains) => domains,
        };
        let refuse = |cause: Error| rustls::CertificateError::Other(rustls::OtherError(Arc::new(cause)));
        let names = principal::Names::of(leaf).map_err(refuse)?;
        let domain = names.spiffe_id().and_then(spiffe::trust_domain);
        let domain = domain.ok_or_else(|| refuse(error("the certificate has no single, well-formed SPIFFE ID")))?;
        let unknown = || refuse(error(format_args!("the bundle map has no roots for trust domain {domain}")));
        Ok(domains.get(domain).ok_or_else(unknown)?)
    }
}

/// At least one.
fn certificates(text: &str) -> Result<Vec<CertificateDer<'static>>, Error> {
    let text = unindented(text);
    match CertificateDer::pem_slice_iter(text.as_bytes()).collect::<Result<Vec<_>, _>>() {
        Ok(found) if found.is_empty() => Err(error("found no certificate in PEM form")),
        Ok(found) => Ok(found),
        Err(pem::Error::MissingSectionEnd { .. }) => Err(error("a PEM section has no END line")),
        Err(_) => Err(error("a PEM section is malformed")),
    }
}

/// The parser skips a section without a word if its first line is indented, or follows the
/// byte-order mark of a file that was appended.
fn unindented(text: &str) -> String {
    let lines = text.split(['\r', '\n']).map(|line| line.trim_start_matches('\u{feff}').trim());
    lines.flat_map(|line| [line, "\n"]).collect()
}

fn root_store(roots: Vec<CertificateDer<'static>>) -> Result<Arc<RootCertStore>, Error> {
    let mut store = RootCertStore::empty();
    for (index, root) in roots.into_iter().enumerate() {
        store.add(root).map_err(|cause| error(format_args!("root {} is unusable: {cause}", index + 1)))?;
    }
    Ok(Arc::new(store))
}

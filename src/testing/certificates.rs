//! Throwaway certificates.

use std::net::IpAddr;
use std::sync::atomic::{AtomicU64, Ordering};

use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose, SanType,
};

use crate::tls::{CertificateProvider, Identity, Roots};
use crate::watch::{Watch, WatchSender};

/// A certificate authority with a fresh P-256 key.
///
/// ```
/// use xds_listener::testing::Authority;
///
/// let mesh = Authority::new();
/// let certificate = mesh.issue(&["localhost", "spiffe://cluster.local/ns/shop/sa/frontend"]);
/// assert_eq!(certificate.root_pem(), mesh.pem());
/// ```
#[derive(Debug)]
pub struct Authority {
    issuer: Issuer<'static, KeyPair>,
    pem: String,
}

/// A certificate for servers and clients alike, with its key and its authority's root.
///
/// It is a [`CertificateProvider`] of both, and it never rotates.
#[derive(Clone, Debug)]
pub struct Certificate {
    pem: String,
    key_pem: String,
    root_pem: String,
}

impl Authority {
    /// A new authority, unrelated to any other.
    pub fn new() -> Self {
        static COUNT: AtomicU64 = AtomicU64::new(1);
        let number = COUNT.fetch_add(1, Ordering::Relaxed);
        let name = format!("Throwaway authority {number}");
        let key = new_key();

        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, name);
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.key_usages = vec![
            KeyUsagePurpose::KeyCertSign,
            KeyUsagePurpose::DigitalSignature,
        ];
        let pem = params
            .self_signed(&key)
            .expect("the parameters are valid")
            .pem();
        Self {
            issuer: Issuer::new(params, key),
            pem,
        }
    }

    /// The root certificate.
    pub fn pem(&self) -> &str {
        &self.pem
    }

    /// Issues a certificate. Each name is a URI such as a SPIFFE ID, an IP address, a DNS name, or
    /// `CN=` and the subject's common name.
    ///
    /// # Panics
    ///
    /// If a URI or a DNS name is not ASCII.
    pub fn issue(&self, names: &[&str]) -> Certificate {
        self.sign(names, CertificateParams::default())
    }

    /// Like [`issue`](Self::issue), but the certificate expired long ago.
    pub fn issue_expired(&self, names: &[&str]) -> Certificate {
        let mut params = CertificateParams::default();
        params.not_after = rcgen::date_time_ymd(2001, 1, 1);
        self.sign(names, params)
    }

    fn sign(&self, names: &[&str], mut params: CertificateParams) -> Certificate {
        params
            .distinguished_name
            .push(DnType::CommonName, "Throwaway certificate");
        params.extended_key_usages = vec![
            ExtendedKeyUsagePurpose::ServerAuth,
            ExtendedKeyUsagePurpose::ClientAuth,
        ];
        for &name in names {
            add_name(&mut params, name);
        }
        let key = new_key();
        let pem = params
            .signed_by(&key, &self.issuer)
            .expect("the parameters are valid")
            .pem();
        Certificate {
            pem,
            key_pem: key.serialize_pem(),
            root_pem: self.pem.clone(),
        }
    }
}

impl Default for Authority {
    fn default() -> Self {
        Self::new()
    }
}

impl Certificate {
    /// The certificate.
    pub fn pem(&self) -> &str {
        &self.pem
    }

    /// Its private key, in PKCS#8 form.
    pub fn key_pem(&self) -> &str {
        &self.key_pem
    }

    /// The root that it leads to.
    pub fn root_pem(&self) -> &str {
        &self.root_pem
    }
}

impl CertificateProvider for Certificate {
    fn identity(&self, _: &str) -> Watch<Identity> {
        fixed(Identity::from_pem(&self.pem, &self.key_pem))
    }

    fn roots(&self, _: &str) -> Watch<Roots> {
        fixed(Roots::from_pem(&self.root_pem))
    }
}

fn add_name(params: &mut CertificateParams, name: &str) {
    if let Some(common_name) = name.strip_prefix("CN=") {
        params
            .distinguished_name
            .push(DnType::CommonName, common_name);
        return;
    }
    let ascii = || {
        name.try_into()
            .unwrap_or_else(|_| panic!("{name:?} is not ASCII"))
    };
    // Addresses come first, because an IPv6 address has colons as a URI does.
    let alt_name = if let Ok(ip) = name.parse::<IpAddr>() {
        SanType::IpAddress(ip)
    } else if name.contains(':') {
        SanType::URI(ascii())
    } else {
        SanType::DnsName(ascii())
    };
    params.subject_alt_names.push(alt_name);
}

/// A watch that never changes.
fn fixed<T>(material: Result<T, crate::error::Error>) -> Watch<T> {
    let sender = WatchSender::new();
    match material {
        Ok(material) => sender.send(material),
        Err(error) => sender.fail(error),
    }
    sender.subscribe()
}

fn new_key() -> KeyPair {
    KeyPair::generate().expect("the system has randomness")
}

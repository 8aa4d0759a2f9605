//! A filter chain's TLS settings, turned into a rustls configuration with the newest material.

use std::fmt;
use std::sync::{Arc, OnceLock};
use std::time::SystemTime;

use parking_lot::Mutex;
use rustls::client::danger::HandshakeSignatureValid;
use rustls::crypto::{self, CryptoProvider, WebPkiSupportedAlgorithms};
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::server::{NoServerSessionStorage, WebPkiClientVerifier};
use rustls::sign::SingleCertAndKey;
use rustls::{DigitallySignedStruct, DistinguishedName, ServerConfig, SignatureScheme};

use super::material::Trust;
use super::{ALPN_H2, CertificateProvider, Identity, Roots, error, newest};
use crate::{Error, Watch};

/// A provider instance, and the certificate that a Listener asks of it.
pub(crate) struct Source {
    pub(crate) instance: String,
    pub(crate) certificate: String,
    pub(crate) provider: Arc<dyn CertificateProvider>,
}

impl Source {
    fn blame(&self, cause: Error) -> Error {
        cause.about(format_args!("certificate provider {:?}", self.instance))
    }
}

impl PartialEq for Source {
    fn eq(&self, other: &Self) -> bool {
        (&self.instance, &self.certificate) == (&other.instance, &other.certificate)
            && Arc::ptr_eq(&self.provider, &other.provider)
    }
}

pub(crate) struct ChainTls {
    pub(crate) identity: Source,
    pub(crate) roots: Option<Source>,
    pub(crate) requires_client_certificate: bool,
    crypto: Arc<CryptoProvider>,
    watches: OnceLock<(Watch<Identity>, Option<Watch<Roots>>)>,
    built: Mutex<Option<Built>>,
}

struct Built {
    identity: Identity,
    roots: Option<Roots>,
    server: ServerTls,
}

/// What a server brings to a handshake.
#[derive(Clone, Debug)]
pub(crate) struct ServerTls {
    pub(crate) config: Arc<ServerConfig>,
    /// The URIs in its certificate, as far as they are known.
    pub(super) uris: Arc<[String]>,
}

impl ChainTls {
    pub(crate) fn new(
        identity: Source,
        roots: Option<Source>,
        requires_client_certificate: bool,
        crypto: Arc<CryptoProvider>,
    ) -> Self {
        Self { identity, roots, requires_client_certificate, crypto, watches: OnceLock::new(), built: Mutex::new(None) }
    }

    /// Starts the providers if need be. Validation alone never does.
    pub(crate) fn watch(&self) -> &(Watch<Identity>, Option<Watch<Roots>>) {
        self.watches.get_or_init(|| {
            let roots = self.roots.as_ref().map(|roots| roots.provider.roots(&roots.certificate));
            (self.identity.provider.identity(&self.identity.certificate), roots)
        })
    }

    pub(crate) fn expiry(&self) -> Option<SystemTime> {
        self.watch().0.state().resource().map(Identity::expiry)
    }

    /// Waits for the providers if they have nothing yet.
    pub(crate) async fn server_config(&self) -> Result<ServerTls, Error> {
        let (identity, roots) = self.watch();
        let identity = newest(identity).await.map_err(|e| self.identity.blame(e))?;
        let roots = match self.roots.as_ref().zip(roots.as_ref()) {
            Some((source, watch)) => Some(newest(watch).await.map_err(|e| source.blame(e))?),
            None => None,
        };
        let address = |roots: &Option<Roots>| roots.as_ref().map(|roots| Arc::as_ptr(&roots.0));
        let mut built = self.built.lock();
        if let Some(built) = built.as_ref().filter(|b| b.identity == identity && address(&b.roots) == address(&roots)) {
            return Ok(built.server.clone());
        }
        let config = Arc::new(self.build(&identity, roots.as_ref())?);
        let server = ServerTls { config, uris: identity.uris()?.into() };
        *built = Some(Built { identity, roots, server: server.clone() });
        Ok(server)
    }

    fn build(&self, identity: &Identity, roots: Option<&Roots>) -> Result<ServerConfig, Error> {
        let builder = ServerConfig::builder_with_provider(self.crypto.clone());
        let builder = builder.with_safe_default_protocol_versions().map_err(error)?;
        let builder = match roots {
            None => builder.with_no_client_auth(),
            Some(roots) => {
                let verifier = |store: &Arc<_>| {
                    WebPkiClientVerifier::builder_with_provider(Arc::clone(store), self.crypto.clone()).build()
                };
                builder.with_client_cert_verifier(Arc::new(Verifier {
                    trust: roots.0.try_map(verifier).map_err(error)?,
                    mandatory: self.requires_client_certificate,
                    algorithms: self.crypto.signature_verification_algorithms,
                }))
            }
        };
        let key = identity.certified_key(&self.crypto).map_err(|e| self.identity.blame(e))?;
        let mut config = builder.with_cert_resolver(Arc::new(SingleCertAndKey::from(key)));
        config.alpn_protocols = vec![ALPN_H2.into()];
        // A resumed session skips verification: it would admit an expired certificate or a removed root.
        config.session_storage = Arc::new(NoServerSessionStorage {});
        config.send_tls13_tickets = 0;
        Ok(config)
    }
}

impl PartialEq for ChainTls {
    fn eq(&self, other: &Self) -> bool {
        (&self.identity, &self.roots, self.requires_client_certificate)
            == (&other.identity, &other.roots, other.requires_client_certificate)
    }
}

impl fmt::Debug for ChainTls {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ChainTls")
            .field("identity", &self.identity.instance)
            .field("roots", &self.roots.as_ref().map(|roots| &roots.instance))
            .field("requires_client_certificate", &self.requires_client_certificate)
            .finish_non_exhaustive()
    }
}

/// Verifies a client against the roots that apply to it.
#[derive(Debug)]
struct Verifier {
    trust: Trust<Arc<dyn ClientCertVerifier>>,
    mandatory: bool,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ClientCertVerifier for Verifier {
    fn client_auth_mandatory(&self) -> bool {
        self.mandatory
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        match &self.trust {
            Trust::Everyone(verifier) => verifier.root_hint_subjects(),
            Trust::Domains(_) => &[],
        }
    }

    fn verify_client_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<ClientCertVerified, rustls::Error> {
        self.trust.select(leaf)?.verify_client_cert(leaf, intermediates, now)
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls12_signature(message, leaf, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls13_signature(message, leaf, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

//! TLS towards the control plane (gRFC A65).

use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{Resumption, WebPkiServerVerifier};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::sign::SingleCertAndKey;
use rustls::{ClientConfig, DigitallySignedStruct, SignatureScheme};

use super::material::Trust;
use super::{ALPN_H2, CertificateProvider, FileWatcher, Roots, error, newest};
use crate::Error;

/// A configuration with the files' newest material. With no file of roots, the system's are used.
pub(crate) async fn client_config(
    files: Option<&FileWatcher>,
    crypto: Arc<CryptoProvider>,
) -> Result<ClientConfig, Error> {
    let roots = match files.filter(|watcher| watcher.files().roots.is_some()) {
        Some(watcher) => newest(&watcher.roots("")).await?,
        None => tokio::task::spawn_blocking(Roots::of_system).await.map_err(error)??,
    };
    let verifier =
        |store: &Arc<_>| WebPkiServerVerifier::builder_with_provider(Arc::clone(store), crypto.clone()).build();
    let verifier = Verifier {
        trust: roots.0.try_map(verifier).map_err(error)?,
        schemes: crypto.signature_verification_algorithms.supported_schemes(),
    };
    let builder = ClientConfig::builder_with_provider(crypto.clone())
        .with_safe_default_protocol_versions()
        .map_err(error)?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier));
    let mut config = match files.filter(|watcher| watcher.files().identity.is_some()) {
        Some(watcher) => {
            let key = newest(&watcher.identity("")).await?.certified_key(&crypto)?;
            builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(key)))
        }
        None => builder.with_no_client_auth(),
    };
    config.alpn_protocols = vec![ALPN_H2.into()];
    config.resumption = Resumption::disabled();
    Ok(config)
}

/// The standard checks, the host name among them, against the roots that apply to the server.
#[derive(Debug)]
struct Verifier {
    trust: Trust<Arc<WebPkiServerVerifier>>,
    schemes: Vec<SignatureScheme>,
}

type Checked<T> = Result<T, rustls::Error>;

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Checked<ServerCertVerified> {
        self.trust.select(leaf)?.verify_server_cert(leaf, intermediates, name, ocsp, now)
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Checked<HandshakeSignatureValid> {
        self.trust.select(leaf)?.verify_tls12_signature(message, leaf, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Checked<HandshakeSignatureValid> {
        self.trust.select(leaf)?.verify_tls13_signature(message, leaf, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.schemes.clone()
    }
}

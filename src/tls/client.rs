//! TLS towards the control plane (gRFC A65).

use std::sync::Arc;

use rustls::ClientConfig;
use rustls::client::Resumption;
use rustls::crypto::CryptoProvider;
use rustls::sign::SingleCertAndKey;

use super::verifier::ServerVerifier;
use super::{ALPN_H2, CertificateProvider, FileWatcher, Roots, error, newest};
use crate::error::Error;

/// A configuration with the files' newest material. With no file of roots, the system's are used.
pub(crate) async fn client_config(
    files: Option<&FileWatcher>,
    crypto: Arc<CryptoProvider>,
) -> Result<ClientConfig, Error> {
    let roots = match files.filter(|watcher| watcher.files().roots.is_some()) {
        Some(watcher) => newest(&watcher.roots("")).await?,
        None => {
            let loading = tokio::task::spawn_blocking(Roots::of_system);
            loading.await.map_err(error)??
        }
    };
    let verifier = ServerVerifier {
        roots,
        algorithms: crypto.signature_verification_algorithms,
    };
    let builder = ClientConfig::builder_with_provider(crypto.clone())
        .with_safe_default_protocol_versions()
        .map_err(error)?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier));
    let mut config = match files.filter(|watcher| watcher.files().identity.is_some()) {
        Some(watcher) => {
            let identity = newest(&watcher.identity("")).await?;
            let key = identity.certified_key(&crypto)?;
            builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(key)))
        }
        None => builder.with_no_client_auth(),
    };
    config.alpn_protocols = vec![ALPN_H2.into()];
    config.resumption = Resumption::disabled();
    Ok(config)
}

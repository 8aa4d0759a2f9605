//! Bearer tokens for the ADS stream: `jwt_token_file` (gRFC A97) and `google_default`.
//!
//! No error here may quote a token.

use std::path::PathBuf;
use std::pin::Pin;
use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use base64::Engine;
use http::HeaderValue;
use parking_lot::Mutex;

use crate::bootstrap::{ChannelCredentials, ServerConfig};
use crate::error::BoxError;
use crate::limits::Budget;
use crate::util::file;

/// A token counts as expired this many seconds early.
const EXPIRY_MARGIN: f64 = 30.0;

pub(super) type TokenSource =
    dyn Fn() -> Pin<Box<dyn Future<Output = Result<String, BoxError>> + Send>> + Send + Sync;

pub(super) struct Tokens(Vec<Arc<TokenSource>>);

impl Tokens {
    #[cfg_attr(not(feature = "google-default"), expect(unused_variables))]
    pub(super) fn new(
        server: &ServerConfig,
        google: &Option<Arc<TokenSource>>,
        file_size: Budget,
    ) -> Self {
        let files = server
            .token_files
            .iter()
            .map(|path| token_file(path.clone(), file_size));
        match server.credentials {
            ChannelCredentials::Insecure => {
                if !server.token_files.is_empty() {
                    tracing::warn!(control_plane = ?server.uri, "call_creds are not sent over insecure channel_creds");
                }
                Self(Vec::new())
            }
            ChannelCredentials::Tls(_) => Self(files.collect()),
            #[cfg(feature = "google-default")]
            ChannelCredentials::GoogleDefault => Self(
                files
                    .chain([google.clone().unwrap_or_else(application_default)])
                    .collect(),
            ),
        }
    }

    /// The `authorization` headers for a new stream.
    pub(super) async fn headers(&self) -> Result<Vec<HeaderValue>, BoxError> {
        let mut headers = Vec::new();
        for source in &self.0 {
            let header = HeaderValue::try_from(format!("Bearer {}", source().await?));
            let mut header =
                header.map_err(|_| "the token has characters that a header cannot carry")?;
            header.set_sensitive(true);
            headers.push(header);
        }
        Ok(headers)
    }
}

/// Streams are rare and back off, so the file is read for each. That is more often than A97 asks,
/// and picks up a replaced token at once. The cached token covers a failed read.
fn token_file(path: PathBuf, file_size: Budget) -> Arc<TokenSource> {
    let cached = Mutex::new(None::<(String, f64)>);
    let read = Arc::new(move || -> Result<String, String> {
        let text =
            file::read_text(&path, file_size).map_err(|error| format!("UNAVAILABLE: {error}"));
        let fresh = text.and_then(|text| match expiry(text.trim()) {
            Some(expiry) => Ok((text.trim().to_owned(), expiry)),
            None => Err(format!(
                "UNAUTHENTICATED: {} holds no JWT with an exp claim",
                path.display()
            )),
        });
        let now = SystemTime::now()
            .duration_since(UNIX_EPOCH)
            .unwrap_or_default()
            .as_secs_f64();
        match (fresh, &mut *cached.lock()) {
            (Ok(fresh), cached) => Ok(cached.insert(fresh).0.clone()),
            (Err(_), Some((token, expiry))) if now < *expiry - EXPIRY_MARGIN => Ok(token.clone()),
            (Err(cause), _) => Err(cause),
        }
    });
    Arc::new(move || {
        let read = read.clone();
        Box::pin(async move { Ok(tokio::task::spawn_blocking(move || read()).await??) })
    })
}

fn expiry(token: &str) -> Option<f64> {
    let [_, claims, _] = token.split('.').collect::<Vec<_>>()[..] else {
        return None;
    };
    let claims = base64::prelude::BASE64_URL_SAFE_NO_PAD
        .decode(claims.trim_end_matches('='))
        .ok()?;
    serde_json::from_slice::<serde_json::Value>(&claims)
        .ok()?
        .get("exp")?
        .as_f64()
}

/// Nothing is looked for until a token is needed.
#[cfg(feature = "google-default")]
fn application_default() -> Arc<TokenSource> {
    const SCOPE: &str = "https://www.googleapis.com/auth/cloud-platform";
    let provider = Arc::new(tokio::sync::OnceCell::new());
    Arc::new(move || {
        let provider = provider.clone();
        Box::pin(async move {
            let token = provider
                .get_or_try_init(gcp_auth::provider)
                .await?
                .token(&[SCOPE])
                .await?;
            Ok(token.as_str().to_owned())
        })
    })
}

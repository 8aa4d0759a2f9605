//! `server_uri`, which is a gRPC target and not an HTTP URL.

use std::net::Ipv6Addr;
use std::path::PathBuf;

use http::uri::Authority;

const DEFAULT_PORT: u16 = 443;

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Target {
    /// `host` has no brackets.
    Tcp {
        host: String,
        port: u16,
        authority: Authority,
    },
    Unix(PathBuf),
}

impl Target {
    pub(crate) fn parse(uri: &str) -> Result<Self, String> {
        let unsupported = |why: &str| format!("{uri:?} {why}; use host:port, dns:///host:port or unix:///path");
        if let Some(rest) = uri.strip_prefix("unix:") {
            return match rest.strip_prefix("//") {
                // Istio writes `unix:///` and then a path that may begin with a slash of its own.
                Some(path) if path.starts_with('/') && path.len() > 1 => {
                    Ok(Self::Unix(format!("/{}", path.trim_start_matches('/')).into()))
                }
                None if !rest.is_empty() => Ok(Self::Unix(rest.into())),
                _ => Err(unsupported("has no socket path")),
            };
        }
        let address = uri.strip_prefix("dns:///").or(uri.strip_prefix("dns:")).unwrap_or(uri);
        if address.contains("//") {
            return Err(unsupported("is not a supported gRPC target"));
        }
        let bracketed = address.parse::<Ipv6Addr>().map_or_else(|_| address.to_owned(), |ip| format!("[{ip}]"));
        let authority = bracketed.parse::<Authority>().ok().filter(|a| !a.host().is_empty() && !address.contains('@'));
        let authority = authority.ok_or_else(|| unsupported("has no valid host"))?;
        let port = match authority.port_u16() {
            Some(port) if port > 0 => port,
            None if authority.as_str() == authority.host() => DEFAULT_PORT,
            _ => return Err(unsupported("has no valid port")),
        };
        Ok(Self::Tcp { host: authority.host().trim_matches(['[', ']']).to_owned(), port, authority })
    }
}

//! Envoy's settings that shorten the authority.

use std::borrow::Cow;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct AuthorityRules {
    pub(crate) strips_trailing_dot: bool,
    pub(crate) strip_port: StripPort,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum StripPort {
    #[default]
    Never,
    /// Only the port that the connection came to.
    Matching,
    Any,
}

impl AuthorityRules {
    pub(super) fn apply(self, authority: &str, local_port: u16) -> Cow<'_, str> {
        if self == Self::default() {
            return authority.into();
        }
        let (sent_host, colon_and_port) = authority.split_at(without_port(authority).len());
        let host = match sent_host.strip_suffix('.') {
            Some(host) if self.strips_trailing_dot => host,
            _ => sent_host,
        };
        // As in Envoy, a port that is no number stays.
        let port = colon_and_port
            .strip_prefix(':')
            .and_then(|port| port.parse::<u32>().ok());
        let strips_port = match self.strip_port {
            StripPort::Never => false,
            StripPort::Matching => port == Some(local_port.into()),
            StripPort::Any => port.is_some(),
        };
        if strips_port || colon_and_port.is_empty() {
            host.into()
        } else if host == sent_host {
            authority.into()
        } else {
            format!("{host}{colon_and_port}").into()
        }
    }
}

/// A colon inside the brackets of an IPv6 address starts no port.
pub(in crate::policy) fn without_port(authority: &str) -> &str {
    match authority.rsplit_once(':') {
        Some((host, port)) if !port.contains(']') => host,
        _ => authority,
    }
}

//! Resource names: the Listener's template, and `xdstp:` URIs (gRFC A47).

use std::collections::BTreeMap;
use std::net::SocketAddr;

use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, utf8_percent_encode};

/// What an address can hold that RFC 3986 does not allow in a path.
const NOT_IN_PATH: &AsciiSet = &CONTROLS.add(b'[').add(b']').add(b'%');

pub(super) fn expand(template: &str, address: SocketAddr) -> String {
    let address = address.to_string();
    if template.starts_with("xdstp:") {
        template.replace(
            "%s",
            &utf8_percent_encode(&address, NOT_IN_PATH).to_string(),
        )
    } else {
        template.replace("%s", &address)
    }
}

/// The authority of an `xdstp:` name. Other names have none.
pub(crate) fn authority_of(name: &str) -> Option<String> {
    let rest = name.strip_prefix("xdstp:")?;
    let authority = rest
        .strip_prefix("//")
        .and_then(|rest| rest.split_once('/'))
        .map_or("", |parts| parts.0);
    Some(
        percent_decode_str(authority)
            .decode_utf8_lossy()
            .into_owned(),
    )
}

/// Sorts the query parameters of an `xdstp:` name. Of a repeated key the last value stays.
pub(crate) fn canonical_name(name: &str) -> String {
    let Some((path, query)) = name.split_once('?').filter(|_| name.starts_with("xdstp:")) else {
        return name.to_owned();
    };
    let pairs = query.split('&').filter(|pair| !pair.is_empty());
    let by_key: BTreeMap<_, _> = pairs.map(|pair| (pair.split('=').next(), pair)).collect();
    if by_key.is_empty() {
        return path.to_owned();
    }
    format!(
        "{path}?{}",
        by_key.into_values().collect::<Vec<_>>().join("&")
    )
}

/// An `xdstp:` name with its escapes decoded, for comparison only. Other names have no escapes.
pub(crate) fn unescaped(name: &str) -> Option<Vec<u8>> {
    name.starts_with("xdstp:")
        .then(|| percent_decode_str(name).collect())
}

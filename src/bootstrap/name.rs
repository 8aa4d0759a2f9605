//! Resource names: the Listener's template, and `xdstp:` URIs (gRFC A47).

use std::collections::BTreeMap;
use std::net::SocketAddr;

use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, utf8_percent_encode};

/// What an address can hold that RFC 3986 does not allow in a path.
const NOT_IN_PATH: &AsciiSet = &CONTROLS.add(b'[').add(b']').add(b'%');

pub(super) fn expand(template: &str, address: SocketAddr) -> String {
    let address = address.to_string();
    if template.starts_with("xdstp:") {
        // A47: the address is percent-encoded only in an `xdstp:` name.
        let escaped = utf8_percent_encode(&address, NOT_IN_PATH).to_string();
        template.replace("%s", &escaped)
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
        .map_or("", |(authority, _path)| authority);
    let decoded = percent_decode_str(authority).decode_utf8_lossy();
    Some(decoded.into_owned())
}

/// Sorts the query parameters of an `xdstp:` name. Of a repeated key the last value stays.
pub(crate) fn canonical_name(name: &str) -> String {
    if !name.starts_with("xdstp:") {
        return name.to_owned();
    }
    let Some((path, query)) = name.split_once('?') else {
        return name.to_owned();
    };
    let pairs = query.split('&').filter(|pair| !pair.is_empty());
    let by_key: BTreeMap<_, _> = pairs.map(|pair| (pair.split('=').next(), pair)).collect();
    if by_key.is_empty() {
        return path.to_owned();
    }
    let sorted: Vec<_> = by_key.into_values().collect();
    format!("{path}?{}", sorted.join("&"))
}

/// An `xdstp:` name with its escapes decoded, for comparison only. Other names have no escapes.
pub(crate) fn unescaped(name: &str) -> Option<Vec<u8>> {
    name.starts_with("xdstp:")
        .then(|| percent_decode_str(name).collect())
}

//! A request as routes and RBAC see it (gRFC A41).

use std::borrow::Cow;

use base64::Engine;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use http::{HeaderMap, HeaderName, Method, Uri};

use crate::matcher::ValueMatcher;

/// Reads every spelling of a `-bin` value, and writes one.
const BASE64: GeneralPurpose = GeneralPurpose::new(
    &base64::alphabet::STANDARD,
    GeneralPurposeConfig::new()
        .with_encode_padding(false)
        .with_decode_allow_trailing_bits(true)
        .with_decode_padding_mode(DecodePaddingMode::Indifferent),
);

#[derive(Clone, Copy, Debug)]
pub(crate) struct Request<'a> {
    pub(crate) authority: &'a str,
    /// The very path that services dispatch on: no query, nothing decoded or removed.
    pub(crate) path: &'a str,
    /// Decides `runtime_fraction`, so that a request judged again takes the same route.
    pub(crate) seed: u64,
    method: &'a Method,
    uri: &'a Uri,
    headers: &'a HeaderMap,
}

impl<'a> Request<'a> {
    pub(crate) fn new(method: &'a Method, uri: &'a Uri, headers: &'a HeaderMap, seed: u64) -> Self {
        let authority = uri.authority().map_or("", |authority| authority.as_str());
        Self { authority, path: uri.path(), seed, method, uri, headers }
    }

    pub(super) fn header(&self, key: &HeaderKey) -> Option<Cow<'a, [u8]>> {
        let text = match key {
            HeaderKey::Absent => return None,
            HeaderKey::Text(name) => return self.joined(name),
            HeaderKey::Binary(name) => return Some(canonical_base64(&self.joined(name)?).into()),
            HeaderKey::Authority => self.authority,
            HeaderKey::Method => self.method.as_str(),
            HeaderKey::Path => self.path,
            HeaderKey::Scheme => self.uri.scheme_str()?,
        };
        Some(text.as_bytes().into())
    }

    fn joined(&self, name: &HeaderName) -> Option<Cow<'a, [u8]>> {
        let mut values = self.headers.get_all(name).into_iter();
        let mut joined = Cow::from(values.next()?.as_bytes());
        for value in values {
            joined.to_mut().push(b',');
            joined.to_mut().extend(value.as_bytes());
        }
        Some(joined)
    }
}

fn canonical_base64(values: &[u8]) -> Vec<u8> {
    let (mut canonical, mut decoded, mut encoded) = (Vec::with_capacity(values.len() + 1), Vec::new(), String::new());
    for value in values.split(|b| *b == b',') {
        decoded.clear();
        encoded.clear();
        let is_base64 = BASE64.decode_vec(value.trim_ascii(), &mut decoded).is_ok();
        BASE64.encode_string(&decoded, &mut encoded);
        canonical.extend(if is_base64 { encoded.as_bytes() } else { value });
        canonical.push(b',');
    }
    canonical.pop();
    canonical
}

/// Where a matcher finds its value.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum HeaderKey {
    Authority,
    Method,
    Path,
    Scheme,
    Text(HeaderName),
    Binary(HeaderName),
    /// A header that is hidden from policy, or that no request can have.
    Absent,
}

impl HeaderKey {
    /// `name` is in lower case.
    pub(crate) fn new(name: &str) -> Self {
        match name {
            ":authority" | "host" => Self::Authority,
            ":method" => Self::Method,
            ":path" => Self::Path,
            ":scheme" => Self::Scheme,
            "te" => Self::Absent,
            _ => match HeaderName::from_lowercase(name.as_bytes()) {
                Ok(header) if name.ends_with("-bin") => Self::Binary(header),
                Ok(header) => Self::Text(header),
                Err(_) => Self::Absent,
            },
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct HeaderMatcher {
    pub(crate) key: HeaderKey,
    pub(crate) value: ValueMatcher,
    pub(crate) invert: bool,
    pub(crate) missing_is_empty: bool,
}

impl HeaderMatcher {
    pub(crate) fn matches(&self, request: &Request<'_>) -> bool {
        let value = request.header(&self.key);
        let value = value.as_deref().or(self.missing_is_empty.then_some(&[]));
        self.value.matches(value, self.invert)
    }
}

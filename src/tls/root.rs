//! One trusted certificate, and the limits that it sets on what it has signed (RFC 5280).

use rustls::pki_types::{CertificateDer, TrustAnchor};
use x509_parser::certificate::X509Certificate;
use x509_parser::der_parser::asn1_rs::{Any, FromDer, ToDer};
use x509_parser::extensions::{GeneralName, GeneralSubtree};

use super::error;
use super::principal::{self, Names};
use crate::error::Error;

/// How the `GeneralName` of a URI begins: context-specific, primitive, number 6.
const URI_TAG: u8 = 0x86;

/// The form in which webpki takes `root`.
///
/// webpki refuses every URI under a constraint on URIs, and so every SPIFFE ID. Those constraints
/// are left out here, and [`check_uris`] applies them. The others stay with webpki.
pub(super) fn anchor(root: &CertificateDer<'_>) -> Result<TrustAnchor<'static>, Error> {
    // Verification reads the root with this parser too, so one that it cannot read is refused now.
    principal::parse(root)?;
    let borrowed = webpki::anchor_from_trusted_cert(root).map_err(error)?;
    let mut anchor = borrowed.to_owned();
    if let Some(constraints) = &anchor.name_constraints {
        let kept =
            without_uris(constraints).ok_or_else(|| error("its name constraints are malformed"))?;
        anchor.name_constraints = Some(kept.into());
    }
    Ok(anchor)
}

/// `constraints` is a list of permitted subtrees, a list of excluded ones, or both.
fn without_uris(mut constraints: &[u8]) -> Option<Vec<u8>> {
    let mut kept = Vec::new();
    while !constraints.is_empty() {
        let (rest, list) = Any::from_der(constraints).ok()?;
        let subtrees = other_subtrees(list.data)?;
        let encoded = Any::new(list.header, &subtrees).to_der_vec().ok()?;
        kept.extend(encoded);
        constraints = rest;
    }
    Some(kept)
}

/// The encodings of the subtrees that do not constrain URIs.
fn other_subtrees(mut subtrees: &[u8]) -> Option<Vec<u8>> {
    let mut kept = Vec::new();
    while !subtrees.is_empty() {
        let (rest, subtree) = Any::from_der(subtrees).ok()?;
        if subtree.data.first() != Some(&URI_TAG) {
            let encoded = &subtrees[..subtrees.len() - rest.len()];
            kept.extend_from_slice(encoded);
        }
        subtrees = rest;
    }
    Some(kept)
}

/// Checks the URIs in a certificate that `root` has signed, directly or not.
pub(super) fn check_uris(root: &X509Certificate<'_>, signed: &[u8]) -> Result<(), Error> {
    let Some(constraints) = root.name_constraints().map_err(error)? else {
        return Ok(());
    };
    let permitted = domains(constraints.value.permitted_subtrees.as_deref())?;
    let excluded = domains(constraints.value.excluded_subtrees.as_deref())?;
    if permitted.is_empty() && excluded.is_empty() {
        return Ok(());
    }
    let Names {
        uris, dns_names, ..
    } = Names::of(signed)?;
    // Policy falls back to DNS names, so a URI must not get past by posing as one.
    let posing = dns_names.into_iter().find(|name| name.contains('/'));
    let forbidden = uris
        .into_iter()
        .find(|uri| !is_allowed(uri, &permitted, &excluded));
    match forbidden.or(posing) {
        Some(name) => Err(error(format_args!(
            "its name constraints do not allow {name:?}"
        ))),
        None => Ok(()),
    }
}

fn domains(subtrees: Option<&[GeneralSubtree<'_>]>) -> Result<Vec<String>, Error> {
    let mut domains = Vec::new();
    for subtree in subtrees.unwrap_or_default() {
        match subtree.base {
            // As an exclusion, a whole URI would match no host and so exclude nothing.
            GeneralName::URI(uri) if uri.contains(['/', ':']) => {
                return Err(error(format_args!(
                    "its name constraint {uri:?} must be a domain alone"
                )));
            }
            GeneralName::URI(domain) => domains.push(domain.to_ascii_lowercase()),
            GeneralName::Invalid(..) => return Err(error("its name constraints are malformed")),
            _ => {}
        }
    }
    Ok(domains)
}

fn is_allowed(uri: &str, permitted: &[String], excluded: &[String]) -> bool {
    // RFC 5280, section 4.2.1.10: under a constraint, a URI with no domain name is refused.
    let Some(host) = host_of(uri) else {
        return false;
    };
    let is_permitted =
        permitted.is_empty() || permitted.iter().any(|domain| permits(domain, &host));
    is_permitted && !excluded.iter().any(|domain| excludes(domain, &host))
}

/// `None` unless it is a plain domain name, which a constraint can be compared with.
fn host_of(uri: &str) -> Option<String> {
    let uri: http::Uri = uri.parse().ok()?;
    let host = uri.host()?;
    let has_user = uri.authority()?.as_str().contains('@');
    let is_name = !has_user
        && !host.ends_with('.')
        && !host.contains(['%', '['])
        && host.parse::<std::net::IpAddr>().is_err();
    is_name.then(|| host.to_ascii_lowercase())
}

/// RFC 5280: `a.b` is that one host, and `.a.b` is every host below it.
fn permits(domain: &str, host: &str) -> bool {
    if domain.starts_with('.') {
        host.ends_with(domain)
    } else {
        host == domain
    }
}

/// Go reads `a.b` to cover the hosts below it too. Each list takes the reading that admits less.
fn excludes(domain: &str, host: &str) -> bool {
    domain.is_empty() || permits(domain, host) || host.ends_with(&format!(".{domain}"))
}

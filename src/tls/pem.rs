//! Finds certificates and keys in PEM files. No error quotes a file, which may hold a key.

use pem::Pem;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

use super::error;
use crate::error::Error;
use crate::util::text::quoted;

/// Sections that share a file with certificates, and that nobody takes for one.
const COMPANIONS: [&str; 3] = ["PRIVATE KEY", "PUBLIC KEY", "PARAMETERS"];

/// At least one certificate.
pub(super) fn certificates(text: &str) -> Result<Vec<CertificateDer<'static>>, Error> {
    let mut certificates = Vec::new();
    let mut unread = Vec::new();
    for section in sections(text)? {
        match section.tag() {
            "CERTIFICATE" | "X509 CERTIFICATE" => certificates.push(section.into_contents().into()),
            tag if COMPANIONS.iter().any(|companion| tag.ends_with(companion)) => {}
            tag => unread.push(quoted(tag)),
        }
    }
    let advice = "only CERTIFICATE sections count; `openssl x509` converts a TRUSTED CERTIFICATE";
    if certificates.is_empty() {
        return Err(match unread.first() {
            None => error("found no certificate in PEM form"),
            Some(tag) => error(format_args!(
                "found no certificate in PEM form, but {tag}: {advice}"
            )),
        });
    }
    if let Some(tag) = unread.first() {
        tracing::warn!(first = %tag, count = unread.len(), advice, "skipped a PEM section");
    }
    Ok(certificates)
}

/// The first key of a kind that rustls takes.
pub(super) fn private_key(text: &str) -> Result<PrivateKeyDer<'static>, Error> {
    let missing = "found no unencrypted PKCS#1, PKCS#8 or SEC1 private key in PEM form";
    let sections = sections(text).map_err(|cause| cause.about(missing))?;
    sections
        .into_iter()
        .find_map(key_in)
        .ok_or_else(|| error(missing))
}

fn key_in(section: Pem) -> Option<PrivateKeyDer<'static>> {
    match section.tag() {
        "PRIVATE KEY" => Some(PrivateKeyDer::Pkcs8(section.into_contents().into())),
        "RSA PRIVATE KEY" => Some(PrivateKeyDer::Pkcs1(section.into_contents().into())),
        "EC PRIVATE KEY" => Some(PrivateKeyDer::Sec1(section.into_contents().into())),
        _ => None,
    }
}

fn sections(text: &str) -> Result<Vec<Pem>, Error> {
    // The parser would take all before an empty line for headers, and trust a root that is
    // commented out.
    let lines = text.split(['\r', '\n']).map(str::trim);
    let kept: Vec<_> = lines
        .filter(|line| !line.is_empty() && !line.starts_with('#'))
        .collect();
    let text = kept.join("\n");

    let sections = pem::parse_many(&text).map_err(|_| error("a PEM section is malformed"))?;
    // It also passes over half a section, as a file that is still being written has.
    if text.matches("-----BEGIN ").count() > sections.len() {
        return Err(error("a PEM section has no END line"));
    }
    if text.matches("-----END ").count() > sections.len() {
        tracing::warn!("skipped a PEM section that has no BEGIN line");
    }
    Ok(sections)
}

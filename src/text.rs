//! Text from outside: reading it from files, and making it safe to show.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use crate::limits::Budget;
use crate::{Error, ErrorKind};

/// Longer messages lose their middle: the subject comes first and the reason last.
const MAX_LINE_CHARS: usize = 2000;

/// Reads a text file: UTF-8, or UTF-16 with a byte-order mark. Errors name the path.
pub(crate) fn read_file(path: &Path, size: Budget) -> Result<String, Error> {
    let bytes = read_bytes(path, size)?;
    let (text, _, malformed) = encoding_rs::UTF_8.decode(&bytes);
    if malformed || text.contains('\0') {
        let cause =
            "the encoding is neither UTF-8 nor UTF-16 with a byte-order mark; save it as UTF-8";
        return Err(file_error(path, cause));
    }
    Ok(text.into_owned())
}

/// Reads a PEM file. Its sections are ASCII, and what stands between them may be any bytes.
pub(crate) fn read_pem_file(path: &Path, size: Budget) -> Result<String, Error> {
    let bytes = read_bytes(path, size)?;
    let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
    Ok(text.into_owned())
}

fn read_bytes(path: &Path, mut size: Budget) -> Result<Vec<u8>, Error> {
    // One byte past the limit is enough to tell that the file is too large.
    let most = (size.max() as u64).saturating_add(1);
    let mut bytes = Vec::new();
    let file = File::open(path).map_err(|e| file_error(path, e))?;
    file.take(most)
        .read_to_end(&mut bytes)
        .map_err(|e| file_error(path, e))?;
    size.spend(bytes.len()).map_err(|e| file_error(path, e))?;
    Ok(bytes)
}

fn file_error(path: &Path, cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::File, format_args!("{}: {cause}", path.display()))
}

/// Escapes whatever could move a terminal's cursor, reorder text or forge a log line.
pub(crate) fn printable(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for c in text.chars() {
        let reorders = matches!(c, '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if c.is_control() || reorders {
            safe.extend(c.escape_default());
        } else {
            safe.push(c);
        }
    }
    safe
}

/// [`printable`], and of bounded length.
pub(crate) fn one_line(text: &str) -> String {
    let half = MAX_LINE_CHARS / 2;
    match (
        text.char_indices().nth(half),
        text.char_indices().nth_back(half),
    ) {
        (Some((head, _)), Some((tail, _))) if head < tail => {
            printable(&format!("{} [...] {}", &text[..head], &text[tail..]))
        }
        _ => printable(text),
    }
}

/// A name in quotes, cut short if it is long, for a message that may be repeated many times.
pub(crate) fn quoted(name: &str) -> String {
    const MAX_CHARS: usize = 200;
    match name.char_indices().nth(MAX_CHARS) {
        Some((end, _)) => format!("{:?}...", &name[..end]),
        None => format!("{name:?}"),
    }
}

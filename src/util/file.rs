//! Reads small files, within a limit on their size.

use std::fmt::Display;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use crate::limits::Budget;

/// A path, and why it cannot be read.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct FileError(String);

impl FileError {
    fn new(path: &Path, cause: impl Display) -> Self {
        Self(format!("{}: {cause}", path.display()))
    }
}

/// Reads a text file: UTF-8, or UTF-16 with a byte-order mark.
pub(crate) fn read_text(path: &Path, size: Budget) -> Result<String, FileError> {
    let bytes = read_bytes(path, size)?;
    let (text, _, malformed) = encoding_rs::UTF_8.decode(&bytes);
    // UTF-16 with no byte-order mark can pass for UTF-8 that is full of NULs.
    if malformed || text.contains('\0') {
        let cause =
            "the encoding is neither UTF-8 nor UTF-16 with a byte-order mark; save it as UTF-8";
        return Err(FileError::new(path, cause));
    }
    Ok(text.into_owned())
}

/// Reads a PEM file. Its sections are ASCII, and what stands between them may be any bytes.
pub(crate) fn read_pem(path: &Path, size: Budget) -> Result<String, FileError> {
    let bytes = read_bytes(path, size)?;
    let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
    Ok(text.into_owned())
}

fn read_bytes(path: &Path, mut size: Budget) -> Result<Vec<u8>, FileError> {
    // One byte past the limit is enough to tell that the file is too large.
    let most = (size.max() as u64).saturating_add(1);
    let mut bytes = Vec::new();
    let file = File::open(path).map_err(|e| FileError::new(path, e))?;
    file.take(most)
        .read_to_end(&mut bytes)
        .map_err(|e| FileError::new(path, e))?;
    size.spend(bytes.len())
        .map_err(|e| FileError::new(path, e))?;
    Ok(bytes)
}

//! Kubernetes' downward API files: a `key="value"` line for each entry, the value quoted as in Go.

use std::str::Chars;

use super::Strings;

pub(crate) fn downward_map(text: &str) -> Result<Strings, String> {
    let mut map = Strings::new();
    // A carriage return inside a value is always escaped.
    let lines = text.lines().flat_map(|line| line.split('\r'));
    for (number, line) in (1..).zip(lines) {
        if line.trim().is_empty() {
            continue;
        }
        let (key, value) = entry(line).map_err(|cause| format!("line {number}: {cause}"))?;
        if map.insert(key.to_owned(), value).is_some() {
            return Err(format!("line {number}: the key {key:?} appears twice"));
        }
    }
    Ok(map)
}

/// Errors never quote the value, which may hold a secret.
fn entry(line: &str) -> Result<(&str, String), &'static str> {
    const SHAPE: &str = "expected key=\"value\"";
    let (key, quoted) = line.split_once('=').ok_or(SHAPE)?;
    let key = key.trim();
    let is_allowed = |b: u8| b.is_ascii_alphanumeric() || b"-_./".contains(&b);
    if key.is_empty() || !key.bytes().all(is_allowed) {
        return Err("the key may have only letters, digits and -_./");
    }
    let opened = quoted.trim().strip_prefix('"').ok_or(SHAPE)?;
    let escaped = opened.strip_suffix('"').ok_or(SHAPE)?;
    Ok((key, unescape(escaped)?))
}

fn unescape(escaped: &str) -> Result<String, &'static str> {
    let mut rest = escaped.chars();
    // Bytes, since a `\x` escape may be only a part of a character.
    let mut bytes = Vec::new();
    while let Some(c) = rest.next() {
        let c = match c {
            '"' => return Err("a quote inside the value is not escaped"),
            '\\' => match rest.next().ok_or("the closing quote is escaped")? {
                c @ ('"' | '\\') => c,
                'a' => '\x07',
                'b' => '\x08',
                'f' => '\x0c',
                'n' => '\n',
                'r' => '\r',
                't' => '\t',
                'v' => '\x0b',
                'x' => {
                    bytes.push(hex(&mut rest, 2)? as u8);
                    continue;
                }
                'u' => code_point(&mut rest, 4)?,
                'U' => code_point(&mut rest, 8)?,
                _ => return Err("the value has an unknown escape"),
            },
            c => c,
        };
        bytes.extend(c.encode_utf8(&mut [0; 4]).bytes());
    }
    String::from_utf8(bytes).map_err(|_| "the value's \\x escapes are not UTF-8")
}

fn code_point(rest: &mut Chars<'_>, digits: usize) -> Result<char, &'static str> {
    char::from_u32(hex(rest, digits)?).ok_or("an escape is not a code point")
}

fn hex(rest: &mut Chars<'_>, digits: usize) -> Result<u32, &'static str> {
    let mut number = 0;
    for _ in 0..digits {
        let Some(digit) = rest.next().and_then(|c| c.to_digit(16)) else {
            return Err("an escape has too few hexadecimal digits");
        };
        number = (number << 4) | digit;
    }
    Ok(number)
}

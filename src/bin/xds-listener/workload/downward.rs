//! Kubernetes' downward API files: a `key="value"` line for each entry, the value quoted as in Go.

use super::Strings;

pub(crate) fn downward_map(text: &str) -> Result<Strings, String> {
    let mut map = Strings::new();
    // A carriage return inside a value is always escaped.
    let lines = text.lines().flat_map(|line| line.split('\r'));
    for (number, line) in (1..).zip(lines).filter(|(_, line)| !line.trim().is_empty()) {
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
    let (key, quoted) = line
        .split_once('=')
        .map(|(key, quoted)| (key.trim(), quoted.trim()))
        .ok_or(SHAPE)?;
    if key.is_empty()
        || !key
            .bytes()
            .all(|b| b.is_ascii_alphanumeric() || b"-_./".contains(&b))
    {
        return Err("the key may have only letters, digits and -_./");
    }
    let mut rest = quoted
        .strip_prefix('"')
        .and_then(|rest| rest.strip_suffix('"'))
        .ok_or(SHAPE)?
        .chars();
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
                c @ ('u' | 'U') => char::from_u32(hex(&mut rest, if c == 'u' { 4 } else { 8 })?)
                    .ok_or("an escape is not a code point")?,
                _ => return Err("the value has an unknown escape"),
            },
            c => c,
        };
        bytes.extend(c.encode_utf8(&mut [0; 4]).bytes());
    }
    Ok((
        key,
        String::from_utf8(bytes).map_err(|_| "the value's \\x escapes are not UTF-8")?,
    ))
}

fn hex(rest: &mut std::str::Chars<'_>, digits: usize) -> Result<u32, &'static str> {
    let number = (0..digits).try_fold(0, |number, _| {
        Some(number << 4 | rest.next()?.to_digit(16)?)
    });
    number.ok_or("an escape has too few hexadecimal digits")
}

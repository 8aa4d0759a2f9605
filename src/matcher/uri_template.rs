//! Envoy's path templates, such as `/pkg.Service/*` and `/files/{name=**}.txt`.

const MAX_BYTES: usize = 1024;
const MAX_VARIABLES: usize = 5;
const MAX_NAME_LENGTH: usize = 16;
/// With letters and digits, what a literal may hold: RFC 3986's `pchar` without `*`.
const PUNCTUATION: &str = "-._~%!$&'()+,;:@=";
const ONE_SEGMENT: &str = "[-._~%!$&'()+,;:@=*a-zA-Z0-9]+";
const ANY_SEGMENTS: &str = "[-._~%!$&'()+,;:@=*a-zA-Z0-9/]*";

/// The RE2 pattern that accepts the same paths as `template`.
pub(crate) fn to_regex(template: &str) -> Result<String, String> {
    if template.len() > MAX_BYTES {
        return Err(format!("it is longer than {MAX_BYTES} bytes"));
    }
    let mut rest = template.strip_prefix('/').ok_or("it must start with /")?;
    let mut output = Output {
        regex: "/".into(),
        saw_double_star: false,
    };
    let mut variables = Vec::new();
    while !rest.is_empty() {
        rest = match rest.strip_prefix('{') {
            Some(opened) => {
                let (variable, rest) = opened.split_once('}').ok_or("missing }")?;
                let (name, pattern) = variable.split_once('=').unwrap_or((variable, "*"));
                check_name(name, &variables)?;
                variables.push(name);
                output.variable(name, pattern)?;
                rest
            }
            None => output.segment(rest)?,
        };
        if let Some(next) = rest.strip_prefix('/') {
            output.regex.push('/');
            rest = next;
        } else if !rest.is_empty() {
            let after_suffix = output.literal(rest)?;
            if !after_suffix.is_empty() {
                return Err(format!("{rest:?}: only the last segment may have a suffix"));
            }
            break;
        }
    }
    Ok(output.regex)
}

fn check_name(name: &str, earlier: &[&str]) -> Result<(), String> {
    let well_formed = name.starts_with(|c: char| c.is_ascii_alphabetic())
        && name.len() <= MAX_NAME_LENGTH
        && name.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'_');
    if !well_formed || earlier.contains(&name) {
        return Err(format!("the variable name {name:?} is invalid or repeated"));
    }
    if earlier.len() == MAX_VARIABLES {
        return Err(format!("more than {MAX_VARIABLES} variables"));
    }
    Ok(())
}

struct Output {
    regex: String,
    saw_double_star: bool,
}

impl Output {
    /// Translates the `pattern` of `{name=pattern}`.
    fn variable(&mut self, name: &str, pattern: &str) -> Result<(), String> {
        for (index, segment) in pattern.split('/').enumerate() {
            if index > 0 {
                self.regex.push('/');
            }
            let rest = self.segment(segment)?;
            if !rest.is_empty() {
                return Err(format!("invalid segment {segment:?} in variable {name:?}"));
            }
        }
        Ok(())
    }

    /// Translates the wildcard or literal that `text` starts with, and returns the rest.
    fn segment<'a>(&mut self, text: &'a str) -> Result<&'a str, String> {
        let Some(rest) = text.strip_prefix('*') else {
            return self.literal(text);
        };
        if self.saw_double_star {
            return Err("no wildcard may follow **".into());
        }
        if let Some(rest) = rest.strip_prefix('*') {
            self.saw_double_star = true;
            self.regex += ANY_SEGMENTS;
            return Ok(rest);
        }
        self.regex += ONE_SEGMENT;
        Ok(rest)
    }

    /// Translates the literal that `text` starts with, and returns the rest.
    fn literal<'a>(&mut self, text: &'a str) -> Result<&'a str, String> {
        let rest =
            text.trim_start_matches(|c: char| c.is_ascii_alphanumeric() || PUNCTUATION.contains(c));
        if rest.len() == text.len() {
            return Err(format!("expected a path segment at {text:?}"));
        }
        let literal = &text[..text.len() - rest.len()];
        self.regex += &format!(r"\Q{literal}\E");
        Ok(rest)
    }
}

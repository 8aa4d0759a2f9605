//! Translates RE2 syntax into that of the `regex` crates.
//!
//! The two look alike but differ in meaning: `\d` and `\b` are Unicode there, and `[a&&b]` is an
//! intersection. So the pattern is parsed as RE2 parses it, and written out with every literal
//! escaped. Groups are balanced here, so the result can be wrapped in anchors.

use std::fmt::Write;

const MAX_REPEAT: u32 = 1000;
/// What a Unicode class takes as a list of ranges, before any size limit applies.
const UNICODE_CLASS_BYTES: usize = 4 << 10;
/// Folding the case of a wide class visits each of its code points, which takes milliseconds and
/// may leave no trace in the automaton. This charge stands in for that time.
const FOLDED_CLASS_BYTES: usize = 64 << 10;
const WIDE_RANGE: u32 = 0x400;
const CATEGORIES: &str =
    "Cc Cf Co L Ll Lm Lo Lt Lu M Mc Me Mn N Nd Nl No P Pc Pd Pe Pf Pi Po Ps S Sc Sk Sm So Z Zl Zp Zs";
const POSIX_CLASSES: &str = "alnum alpha ascii blank cntrl digit graph lower print punct space upper word xdigit";

type Result<T> = std::result::Result<T, String>;

/// Also gives what compiling the classes will cost, in bytes.
pub(super) fn translate(pattern: &str) -> Result<(String, usize)> {
    let mut parser = Parser { rest: pattern, may_have_posix_class: true, ..Parser::default() };
    let mut repeatable = false;
    while !parser.rest.is_empty() {
        repeatable = match parser.repetition()? {
            Some(_) if !repeatable => return Err("a repetition has nothing to repeat".into()),
            Some(operator) => {
                parser.out += &operator;
                if parser.eat("?") {
                    parser.out.push('?');
                }
                false
            }
            None => parser.atom()?,
        };
    }
    if parser.open_groups > 0 {
        return Err("missing )".into());
    }
    Ok((parser.out, parser.cost))
}

#[derive(Default)]
struct Parser<'a> {
    rest: &'a str,
    out: String,
    open_groups: usize,
    may_fold_case: bool,
    may_have_posix_class: bool,
    cost: usize,
}

impl<'a> Parser<'a> {
    /// Takes a repetition operator. Braces that do not form one are literals.
    fn repetition(&mut self) -> Result<Option<String>> {
        if let Some(operator) = ["*", "+", "?"].into_iter().find(|operator| self.eat(operator)) {
            return Ok(Some(operator.into()));
        }
        let Some(inner) = self.rest.strip_prefix('{') else {
            return Ok(None);
        };
        let length = inner.bytes().take_while(|b| b.is_ascii_digit() || *b == b',').count();
        let (bounds, after) = inner.split_at(length);
        let (min, max) = match bounds.split_once(',') {
            Some((min, "")) => (min, min),
            Some(both) => both,
            None => (bounds, bounds),
        };
        let is_count = |text: &str| !text.is_empty() && !text.contains(',') && (text == "0" || !text.starts_with('0'));
        let Some(after) = after.strip_prefix('}').filter(|_| is_count(min) && is_count(max)) else {
            return Ok(None);
        };
        match (min.parse::<u32>(), max.parse::<u32>()) {
            (Ok(min), Ok(max)) if min <= max && max <= MAX_REPEAT => {}
            _ => return Err(format!("invalid repetition count {{{bounds}}}")),
        }
        self.rest = after;
        Ok(Some(format!("{{{bounds}}}")))
    }

    /// Takes anything but a repetition, and says whether one may follow.
    fn atom(&mut self) -> Result<bool> {
        if self.eat(r"\Q") {
            let (quoted, rest) = self.rest.split_once(r"\E").unwrap_or((self.rest, ""));
            self.rest = rest;
            quoted.chars().for_each(|c| self.literal(c));
            return Ok(!quoted.is_empty());
        }
        let assertions = [(r"\A", r"\A"), (r"\z", r"\z"), (r"\b", r"(?-u:\b)"), (r"\B", r"(?-u:\B)")];
        if let Some((_, translated)) = assertions.into_iter().find(|(source, _)| self.eat(source)) {
            self.out += translated;
            return Ok(true);
        }
        if self.named_class()? {
            return Ok(true);
        }
        match self.next()? {
            '(' => return self.group().map(|()| false),
            '|' => {
                self.out.push('|');
                return Ok(false);
            }
            ')' => {
                self.open_groups = self.open_groups.checked_sub(1).ok_or("unexpected )")?;
                self.out.push(')');
            }
            '[' => self.bracket_class()?,
            c @ ('.' | '^' | '$') => self.out.push(c),
            '\\' => {
                let c = self.escape()?;
                self.literal(c);
            }
            c => self.literal(c),
        }
        Ok(true)
    }

    fn group(&mut self) -> Result<()> {
        let mut flags = "";
        if self.eat("?P<") || self.eat("?<") {
            let name = self.take_until(">").unwrap_or_default();
            if name.is_empty() || !name.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'_') {
                return Err("invalid group name, or a look-behind".into());
            }
        } else if self.eat("?") {
            let length = self.rest.bytes().take_while(|b| b"imsU-".contains(b)).count();
            (flags, self.rest) = self.rest.split_at(length);
            self.may_fold_case |= flags.contains('i');
            if self.eat(")") {
                if !flags.is_empty() {
                    let _ = write!(self.out, "(?{flags})");
                }
                return Ok(());
            }
            if !self.eat(":") {
                return Err("unsupported flag or group; RE2 has no look-ahead".into());
            }
        }
        self.open_groups += 1;
        let _ = write!(self.out, "(?{flags}:");
        Ok(())
    }

    fn bracket_class(&mut self) -> Result<()> {
        self.out.push('[');
        if self.eat("^") {
            self.out.push('^');
        }
        // A `]` in first place is a literal.
        loop {
            let is_wide = ["[:^", r"\D", r"\S", r"\W", r"\p", r"\P"].iter().any(|class| self.rest.starts_with(class));
            self.charge_folding(is_wide);
            if !self.posix_class()? && !self.named_class()? {
                let low = self.class_char()?;
                self.literal(low);
                if !self.rest.starts_with("-]") && self.eat("-") {
                    let high = self.class_char()?;
                    self.charge_folding(u32::from(high).saturating_sub(low.into()) > WIDE_RANGE);
                    self.out.push('-');
                    self.literal(high);
                }
            }
            if self.eat("]") {
                self.out.push(']');
                return Ok(());
            }
        }
    }

    fn class_char(&mut self) -> Result<char> {
        match self.next().map_err(|_| "missing ]")? {
            '\\' => self.escape(),
            c => Ok(c),
        }
    }

    fn posix_class(&mut self) -> Result<bool> {
        let Some(opened) = self.rest.strip_prefix("[:").filter(|_| self.may_have_posix_class) else {
            return Ok(false);
        };
        let Some((name, rest)) = opened.split_once(":]") else {
            self.may_have_posix_class = false;
            return Ok(false);
        };
        let bare = name.strip_prefix('^').unwrap_or(name);
        if !POSIX_CLASSES.split(' ').any(|known| known == bare) {
            return Err(format!("unknown class [:{name}:]"));
        }
        self.rest = rest;
        let _ = write!(self.out, "[:{name}:]");
        Ok(true)
    }

    /// Takes a Perl or Unicode class. The translation is valid inside brackets too.
    fn named_class(&mut self) -> Result<bool> {
        let (members, negated) = match self.rest.as_bytes() {
            [b'\\', letter @ (b'd' | b'D' | b's' | b'S' | b'w' | b'W' | b'p' | b'P'), ..] => {
                self.rest = &self.rest[2..];
                let (members, negated) = match letter.to_ascii_lowercase() {
                    b'd' => ("0-9".into(), false),
                    b's' => (r"\t\n\f\r\x20".into(), false),
                    b'w' => ("0-9A-Za-z_".into(), false),
                    _ => self.unicode_class()?,
                };
                (members, negated != letter.is_ascii_uppercase())
            }
            _ => return Ok(false),
        };
        let _ = write!(self.out, "[{}{members}]", if negated { "^" } else { "" });
        Ok(true)
    }

    fn unicode_class(&mut self) -> Result<(String, bool)> {
        self.cost += UNICODE_CLASS_BYTES;
        self.charge_folding(true);
        let written = match self.next()? {
            '{' => self.take_until("}").ok_or("missing }")?.to_owned(),
            letter => letter.to_string(),
        };
        let name = written.strip_prefix('^').unwrap_or(&written);
        let members = match name {
            "Any" => r"\x00-\x{10FFFF}".into(),
            // RE2 leaves out the unassigned code points.
            "C" => r"\p{Cc}\p{Cf}\p{Co}".into(),
            _ if CATEGORIES.split(' ').any(|known| known == name) => format!(r"\p{{gc={name}}}"),
            _ if name.starts_with(|c: char| c.is_ascii_uppercase())
                && name.bytes().all(|b| b.is_ascii_alphabetic() || b == b'_') =>
            {
                format!(r"\p{{sc={name}}}")
            }
            _ => return Err(format!("unknown Unicode class {name:?}")),
        };
        Ok((members, name.len() < written.len()))
    }

    /// Takes the rest of an escape that stands for one character.
    fn escape(&mut self) -> Result<char> {
        let is_octal = |b: &u8| (b'0'..=b'7').contains(b);
        let octal_digits = self.rest.bytes().take(3).take_while(is_octal).count();
        // A lone digit other than 0 would be a back-reference.
        let (digits, radix) = if octal_digits > 1 || self.rest.starts_with('0') {
            (self.take(octal_digits), 8)
        } else if self.eat("x{") {
            (self.take_until("}"), 16)
        } else if self.eat("x") {
            (self.take(2), 16)
        } else {
            return match self.next()? {
                'a' => Ok('\x07'),
                'f' => Ok('\x0c'),
                'n' => Ok('\n'),
                'r' => Ok('\r'),
                't' => Ok('\t'),
                'v' => Ok('\x0b'),
                c if c.is_ascii() && !c.is_ascii_alphanumeric() => Ok(c),
                c => Err(format!(r"unsupported escape \{c}")),
            };
        };
        digits
            .filter(|digits| !digits.starts_with('+'))
            .and_then(|digits| u32::from_str_radix(digits, radix).ok())
            .and_then(char::from_u32)
            .ok_or_else(|| "invalid character code".into())
    }

    fn charge_folding(&mut self, is_wide: bool) {
        self.cost += if is_wide && self.may_fold_case { FOLDED_CLASS_BYTES } else { 0 };
    }

    fn literal(&mut self, c: char) {
        if c.is_ascii_alphanumeric() {
            self.out.push(c);
        } else {
            let _ = write!(self.out, r"\x{{{:X}}}", u32::from(c));
        }
    }

    fn next(&mut self) -> Result<char> {
        let mut chars = self.rest.chars();
        let c = chars.next().ok_or("the pattern ends too soon")?;
        self.rest = chars.as_str();
        Ok(c)
    }

    fn eat(&mut self, prefix: &str) -> bool {
        self.rest.strip_prefix(prefix).map(|rest| self.rest = rest).is_some()
    }

    fn take(&mut self, length: usize) -> Option<&'a str> {
        let taken;
        (taken, self.rest) = self.rest.split_at_checked(length)?;
        Some(taken)
    }

    fn take_until(&mut self, end: &str) -> Option<&'a str> {
        let taken;
        (taken, self.rest) = self.rest.split_once(end)?;
        Some(taken)
    }
}

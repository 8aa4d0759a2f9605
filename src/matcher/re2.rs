//! Translates RE2 syntax into that of the `regex` crates.
//!
//! The two look alike but differ in meaning: `\d` and `\b` are Unicode there, and `[a&&b]` is an
//! intersection. So the pattern is parsed as RE2 parses it, and written out with every literal
//! escaped. Groups are balanced here, so the result can be wrapped in anchors.

use std::fmt::Write;

/// RE2's own limit on the count in `{n,m}`.
const MAX_REPEAT: u32 = 1000;
/// What a Unicode class takes as a list of ranges, before any size limit applies.
const UNICODE_CLASS_BYTES: usize = 4 << 10;
/// Folding the case of a wide class visits each of its code points, which takes milliseconds and
/// may leave no trace in the automaton. This charge stands in for that time.
const FOLDED_CLASS_BYTES: usize = 64 << 10;
const WIDE_RANGE: u32 = 0x400;
/// Putting an operand in a group copies it, and a pattern could ask for that again and again.
const MAX_REWRAPPED_BYTES: usize = 4 << 10;
/// An empty class. It is valid inside brackets too.
const NO_CHARACTER: &str = r"[0&&1]";
const CATEGORIES: &str = "Cc Cf Co L Ll Lm Lo Lt Lu M Mc Me Mn N Nd Nl No P Pc Pd Pe Pf Pi Po Ps \
    S Sc Sk Sm So Z Zl Zp Zs";
const POSIX_CLASSES: &str =
    "alnum alpha ascii blank cntrl digit graph lower print punct space upper word xdigit";

type Result<T> = std::result::Result<T, String>;

/// Also gives what compiling the classes will cost, in bytes.
pub(super) fn translate(pattern: &str) -> Result<(String, usize)> {
    let mut parser = Parser {
        rest: pattern,
        may_have_posix_class: true,
        ..Parser::default()
    };
    let mut follows_repetition = false;
    while !parser.rest.is_empty() {
        let repetition = parser.repetition()?;
        match &repetition {
            Some(_) if follows_repetition => {
                return Err("a repetition has nothing to repeat".into());
            }
            Some(operator) => parser.repeat(operator)?,
            None => parser.atom()?,
        }
        follows_repetition = repetition.is_some();
    }
    if !parser.open_groups.is_empty() {
        return Err("missing )".into());
    }
    Ok((parser.out, parser.cost))
}

#[derive(Default)]
struct Parser<'a> {
    rest: &'a str,
    out: String,
    open_groups: Vec<OpenGroup>,
    /// What a repetition would repeat. A change of flags or an empty quotation leaves it in place.
    operand: Option<Operand>,
    flags: Flags,
    /// The flags that hold at the end of `out`. A change is written only when something follows it.
    written_flags: Flags,
    /// False once no `:]` is left, so that each later `[:` does not search the rest again.
    may_have_posix_class: bool,
    cost: usize,
}

struct OpenGroup {
    /// Where it starts in the output.
    start: usize,
    /// The flags that were in force before it.
    outer_flags: Flags,
}

/// A class as it is written between brackets.
struct Class {
    members: String,
    is_negated: bool,
}

impl Class {
    fn of(members: &str) -> Self {
        Self {
            members: members.to_owned(),
            is_negated: false,
        }
    }
}

#[derive(Clone, Copy)]
struct Operand {
    start: usize,
    is_repeated: bool,
}

/// The flags that change what matches. `U` changes only which match is preferred.
#[derive(Clone, Copy, Default, PartialEq)]
struct Flags {
    folds_case: bool,
    is_multiline: bool,
    dot_takes_newline: bool,
}

impl<'a> Parser<'a> {
    /// Takes a repetition operator. Braces that do not form one are literals.
    fn repetition(&mut self) -> Result<Option<String>> {
        for operator in ["*", "+", "?"] {
            if self.eat(operator) {
                return Ok(Some(operator.into()));
            }
        }
        let Some(inner) = self.rest.strip_prefix('{') else {
            return Ok(None);
        };
        let length = inner
            .bytes()
            .take_while(|b| b.is_ascii_digit() || *b == b',')
            .count();
        let (bounds, after) = inner.split_at(length);
        let (min, max) = match bounds.split_once(',') {
            Some((min, "")) => (min, min),
            Some(both) => both,
            None => (bounds, bounds),
        };
        let is_count = |text: &str| {
            !text.is_empty() && !text.contains(',') && (text == "0" || !text.starts_with('0'))
        };
        let Some(after) = after.strip_prefix('}') else {
            return Ok(None);
        };
        if !is_count(min) || !is_count(max) {
            return Ok(None);
        }
        match (min.parse::<u32>(), max.parse::<u32>()) {
            (Ok(min), Ok(max)) if min <= max && max <= MAX_REPEAT => {}
            _ => return Err(format!("invalid repetition count {{{bounds}}}")),
        }
        self.rest = after;
        Ok(Some(format!("{{{bounds}}}")))
    }

    fn repeat(&mut self, operator: &str) -> Result<()> {
        let operand = self
            .operand
            .as_mut()
            .ok_or("a repetition has nothing to repeat")?;
        // As in `a*(?i)+`. Written side by side, the second operator could be read as part of the
        // first.
        if std::mem::replace(&mut operand.is_repeated, true) {
            if self.out.len() - operand.start > MAX_REWRAPPED_BYTES {
                return Err("too many repetitions of a repetition".into());
            }
            self.out.insert_str(operand.start, "(?:");
            self.out.push(')');
        }
        self.out += operator;
        // Laziness changes nothing where the whole value must match.
        self.eat("?");
        Ok(())
    }

    /// Takes anything but a repetition.
    fn atom(&mut self) -> Result<()> {
        if self.eat(r"\Q") {
            let (quoted, rest) = self.rest.split_once(r"\E").unwrap_or((self.rest, ""));
            self.rest = rest;
            for c in quoted.chars() {
                self.begin_operand();
                self.literal(c);
            }
        } else if self.eat("(") {
            self.group()?;
        } else if self.eat(")") {
            let OpenGroup { start, outer_flags } = self.open_groups.pop().ok_or("unexpected )")?;
            self.out.push(')');
            self.operand = Some(Operand {
                start,
                is_repeated: false,
            });
            self.flags = outer_flags;
            self.written_flags = outer_flags;
        } else if self.eat("|") {
            self.out.push('|');
            self.operand = None;
        } else {
            self.begin_operand();
            self.single()?;
        }
        Ok(())
    }

    /// Takes an assertion, or what stands for one character.
    fn single(&mut self) -> Result<()> {
        let assertions = [
            (r"\A", r"\A"),
            (r"\z", r"\z"),
            (r"\b", r"(?-u:\b)"),
            (r"\B", r"(?-u:\B)"),
        ];
        for (source, translated) in assertions {
            if self.eat(source) {
                self.out += translated;
                return Ok(());
            }
        }
        if self.named_class()? {
            return Ok(());
        }
        match self.next()? {
            '[' => self.bracket_class()?,
            c @ ('.' | '^' | '$') => self.out.push(c),
            '\\' => {
                let code = self.escape()?;
                self.range(code, code);
            }
            c => self.literal(c),
        }
        Ok(())
    }

    fn begin_operand(&mut self) {
        if self.flags != self.written_flags {
            let Flags {
                folds_case,
                is_multiline,
                dot_takes_newline,
            } = self.flags;
            for (letter, is_on) in [
                ('i', folds_case),
                ('m', is_multiline),
                ('s', dot_takes_newline),
            ] {
                let sign = if is_on { "" } else { "-" };
                let _ = write!(self.out, "(?{sign}{letter})");
            }
            self.written_flags = self.flags;
        }
        self.operand = Some(Operand {
            start: self.out.len(),
            is_repeated: false,
        });
    }

    /// Takes what follows a `(`.
    fn group(&mut self) -> Result<()> {
        let mut inner_flags = self.flags;
        if self.eat("?P<") || self.eat("?<") {
            let name = self.take_until(">").unwrap_or_default();
            if name.is_empty() || !name.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'_') {
                return Err("invalid group name, or a look-behind".into());
            }
        } else if self.eat("?") {
            inner_flags = self.changed_flags()?;
            if self.eat(")") {
                self.flags = inner_flags;
                return Ok(());
            }
            if !self.eat(":") {
                return Err("unsupported flag or group; RE2 has no look-ahead".into());
            }
        }
        self.begin_operand();
        self.open_groups.push(OpenGroup {
            start: self.out.len(),
            outer_flags: self.flags,
        });
        self.out += "(?:";
        self.flags = inner_flags;
        self.operand = None;
        Ok(())
    }

    /// Takes letters such as `i-s`. Unlike the `regex` crates, RE2 lets them repeat and cancel.
    fn changed_flags(&mut self) -> Result<Flags> {
        let length = self
            .rest
            .bytes()
            .take_while(|b| b"imsU-".contains(b))
            .count();
        let letters = self.take(length).unwrap_or_default();
        if letters.ends_with('-') || letters.matches('-').count() > 1 {
            return Err("misplaced - among flags".into());
        }
        let mut flags = self.flags;
        let mut is_on = true;
        for letter in letters.chars() {
            match letter {
                'i' => flags.folds_case = is_on,
                'm' => flags.is_multiline = is_on,
                's' => flags.dot_takes_newline = is_on,
                '-' => is_on = false,
                _ => {}
            }
        }
        Ok(flags)
    }

    fn bracket_class(&mut self) -> Result<()> {
        self.out.push('[');
        if self.eat("^") {
            self.out.push('^');
        }
        // A `]` in first place is a literal.
        loop {
            let is_wide = ["[:^", r"\D", r"\S", r"\W", r"\p", r"\P"]
                .iter()
                .any(|class| self.rest.starts_with(class));
            self.charge_folding(is_wide);
            if !self.posix_class()? && !self.named_class()? {
                self.class_range()?;
            }
            if self.eat("]") {
                self.out.push(']');
                return Ok(());
            }
        }
    }

    /// Takes one character of a class, or a range such as `a-z`.
    fn class_range(&mut self) -> Result<()> {
        let low = self.class_char()?;
        // A `-` in last place is a literal.
        let is_range = !self.rest.starts_with("-]") && self.eat("-");
        let high = if is_range { self.class_char()? } else { low };
        if high < low {
            return Err("a range in a class runs backwards".into());
        }
        self.charge_folding(high - low > WIDE_RANGE);
        self.range(low, high);
        Ok(())
    }

    fn class_char(&mut self) -> Result<u32> {
        match self.next().map_err(|_| "missing ]")? {
            '\\' => self.escape(),
            c => Ok(c.into()),
        }
    }

    fn posix_class(&mut self) -> Result<bool> {
        if !self.may_have_posix_class {
            return Ok(false);
        }
        let Some(opened) = self.rest.strip_prefix("[:") else {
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
        let &[b'\\', letter, ..] = self.rest.as_bytes() else {
            return Ok(false);
        };
        if !b"dDsSwWpP".contains(&letter) {
            return Ok(false);
        }
        self.rest = &self.rest[2..];
        // RE2's Perl classes are ASCII only.
        let class = match letter.to_ascii_lowercase() {
            b'd' => Class::of("0-9"),
            b's' => Class::of(r"\t\n\f\r\x20"),
            b'w' => Class::of("0-9A-Za-z_"),
            _ => self.unicode_class()?,
        };
        // A capital letter negates too, so the two negations of `\P{^L}` cancel.
        let is_negated = class.is_negated != letter.is_ascii_uppercase();
        let caret = if is_negated { "^" } else { "" };
        let _ = write!(self.out, "[{caret}{}]", class.members);
        Ok(true)
    }

    fn unicode_class(&mut self) -> Result<Class> {
        self.cost += UNICODE_CLASS_BYTES;
        self.charge_folding(true);
        let written = match self.next()? {
            '{' => self.take_until("}").ok_or("missing }")?.to_owned(),
            letter => letter.to_string(),
        };
        let name = written.strip_prefix('^').unwrap_or(&written);
        let members = match name {
            "Any" => r"\x00-\x{10FFFF}".into(),
            "Cs" => NO_CHARACTER.into(),
            // RE2 leaves out the unassigned code points.
            "C" => r"\p{Cc}\p{Cf}\p{Co}".into(),
            _ if CATEGORIES.split(' ').any(|known| known == name) => format!(r"\p{{gc={name}}}"),
            _ if has_script_form(name) => format!(r"\p{{sc={name}}}"),
            _ => return Err(format!("unknown Unicode class {name:?}")),
        };
        Ok(Class {
            members,
            is_negated: written.starts_with('^'),
        })
    }

    /// Takes the rest of an escape that stands for one code point, which may be a surrogate.
    fn escape(&mut self) -> Result<u32> {
        let is_octal = |b: &u8| (b'0'..=b'7').contains(b);
        let octal_digits = self.rest.bytes().take(3).take_while(is_octal).count();
        // A lone digit other than 0 would be a back-reference.
        if octal_digits > 1 || self.rest.starts_with('0') {
            return code_point(self.take(octal_digits), 8);
        }
        if self.eat("x{") {
            return code_point(self.take_until("}"), 16);
        }
        if self.eat("x") {
            return code_point(self.take(2), 16);
        }
        let escaped = match self.next()? {
            'a' => '\x07',
            'f' => '\x0c',
            'n' => '\n',
            'r' => '\r',
            't' => '\t',
            'v' => '\x0b',
            c if c.is_ascii() && !c.is_ascii_alphanumeric() => c,
            c => return Err(format!(r"unsupported escape \{c}")),
        };
        Ok(u32::from(escaped))
    }

    fn charge_folding(&mut self, is_wide: bool) {
        if is_wide && self.flags.folds_case {
            self.cost += FOLDED_CLASS_BYTES;
        }
    }

    /// Writes one code point, or in a class a range. Surrogates are left out: no value has one, and
    /// Rust cannot name them.
    fn range(&mut self, low: u32, high: u32) {
        let low = char::from_u32(low).unwrap_or('\u{E000}');
        let high = char::from_u32(high).unwrap_or('\u{D7FF}');
        if low == high {
            self.literal(low);
        } else if low < high {
            self.literal(low);
            self.out.push('-');
            self.literal(high);
        } else {
            self.out += NO_CHARACTER;
        }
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
        let Some(rest) = self.rest.strip_prefix(prefix) else {
            return false;
        };
        self.rest = rest;
        true
    }

    fn take(&mut self, length: usize) -> Option<&'a str> {
        let (taken, rest) = self.rest.split_at_checked(length)?;
        self.rest = rest;
        Some(taken)
    }

    fn take_until(&mut self, end: &str) -> Option<&'a str> {
        let (taken, rest) = self.rest.split_once(end)?;
        self.rest = rest;
        Some(taken)
    }
}

/// Whether there is such a script is left to the `regex` crates.
fn has_script_form(name: &str) -> bool {
    name.starts_with(|c: char| c.is_ascii_uppercase())
        && name.bytes().all(|b| b.is_ascii_alphabetic() || b == b'_')
}

/// `digits` is `None` if the escape was cut short.
fn code_point(digits: Option<&str>, radix: u32) -> Result<u32> {
    const INVALID: &str = "invalid character code";
    let digits = digits.ok_or(INVALID)?;
    // `from_str_radix` would accept a sign.
    if digits.starts_with('+') {
        return Err(INVALID.into());
    }
    match u32::from_str_radix(digits, radix) {
        Ok(code) if code <= u32::from(char::MAX) => Ok(code),
        _ => Err(INVALID.into()),
    }
}

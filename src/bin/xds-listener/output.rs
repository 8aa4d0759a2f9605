//! Everything that reaches the terminal goes through here, where control characters are escaped.

use std::io::{self, IsTerminal, Write};

use serde_json::Value;
use xds_listener::tooling::printable;

#[derive(Clone, Copy)]
pub(crate) enum Tone {
    Plain,
    Good,
    Doubtful,
    Bad,
}

/// Aligned columns. Each row colours its first cell.
#[derive(Default)]
pub(crate) struct Table(Vec<(Tone, Vec<String>)>);

impl Table {
    pub(crate) fn row(&mut self, tone: Tone, cells: &[&str]) {
        self.0
            .push((tone, cells.iter().map(|cell| printable(cell)).collect()));
    }

    pub(crate) fn print(&self) -> io::Result<()> {
        let has_colour = io::stdout().is_terminal()
            && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
        // A row's last cell may run on, so it widens no column.
        let mut widths = Vec::new();
        for (_, cells) in &self.0 {
            widths.resize(widths.len().max(cells.len()), 0);
            for (width, cell) in widths
                .iter_mut()
                .zip(&cells[..cells.len().saturating_sub(1)])
            {
                *width = cell.chars().count().max(*width);
            }
        }
        let mut text = String::new();
        for (tone, cells) in &self.0 {
            let mut line = String::new();
            for (column, (cell, width)) in cells.iter().zip(&widths).enumerate() {
                line += &match tone {
                    Tone::Good if has_colour && column == 0 => {
                        format!("\x1b[32m{cell:width$}\x1b[0m  ")
                    }
                    Tone::Doubtful if has_colour && column == 0 => {
                        format!("\x1b[33m{cell:width$}\x1b[0m  ")
                    }
                    Tone::Bad if has_colour && column == 0 => {
                        format!("\x1b[31m{cell:width$}\x1b[0m  ")
                    }
                    _ => format!(
                        "{cell}{}",
                        " ".repeat(width.saturating_sub(cell.chars().count()) + 2)
                    ),
                };
            }
            text += line.trim_end();
            text.push('\n');
        }
        print(&text)
    }
}

pub(crate) fn complain(label: &str, message: &str) {
    let _ = writeln!(io::stderr(), "{label}: {}", printable(message));
}

pub(crate) fn print_json(value: &impl serde::Serialize) -> io::Result<()> {
    print(&(escape_json(&serde_json::to_string_pretty(value)?) + "\n"))
}

/// Block style, with every string quoted as in JSON, so that none reads back as another type.
pub(crate) fn print_yaml(value: &Value) -> io::Result<()> {
    fn lines(value: &Value) -> Vec<String> {
        let mut all = Vec::new();
        let is_block = |value: &Value| {
            value.as_object().is_some_and(|o| !o.is_empty())
                || value.as_array().is_some_and(|a| !a.is_empty())
        };
        match value {
            Value::Object(object) if is_block(value) => {
                for (key, value) in object {
                    let is_plain = key.len() > 1
                        && key.bytes().all(|b| b.is_ascii_alphabetic())
                        && ![
                            "null", "true", "false", "yes", "no", "on", "off", "inf", "nan",
                        ]
                        .contains(&&*key.to_ascii_lowercase());
                    let key = if is_plain {
                        key.clone()
                    } else {
                        Value::from(&**key).to_string()
                    };
                    if is_block(value) {
                        all.push(format!("{key}:"));
                        all.extend(lines(value).into_iter().map(|line| format!("  {line}")));
                    } else {
                        all.push(format!("{key}: {value}"));
                    }
                }
            }
            Value::Array(items) if is_block(value) => {
                let marked = |(at, line)| format!("{} {line}", if at == 0 { '-' } else { ' ' });
                all.extend(
                    items
                        .iter()
                        .flat_map(|item| lines(item).into_iter().enumerate().map(marked)),
                );
            }
            scalar => all.push(scalar.to_string()),
        }
        all
    }
    print(&(escape_json(&lines(value).join("\n")) + "\n"))
}

/// JSON leaves DEL, the C1 controls and the bidirectional marks raw. They occur only in strings.
fn escape_json(json: &str) -> String {
    let mut safe = String::with_capacity(json.len());
    for c in json.chars() {
        if c >= '\x7f' && printable(c.encode_utf8(&mut [0; 4])).starts_with('\\') {
            safe += &format!("\\u{:04x}", u32::from(c));
        } else {
            safe.push(c);
        }
    }
    safe
}

/// A reader that has seen enough, such as `head`, is no error.
fn print(text: &str) -> io::Result<()> {
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => written,
    }
}

/// The last part of a type URL, such as `Listener`.
pub(crate) fn short_type(type_url: &str) -> &str {
    type_url.rsplit(['.', '/']).next().unwrap_or_default()
}

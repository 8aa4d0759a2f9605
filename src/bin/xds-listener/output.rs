//! Everything that reaches the terminal goes through here, where control characters are escaped.

use std::io::{self, Write};

use anstyle::{AnsiColor, Style};
use serde::Serialize;
use serde_json::Value;
use xds_listener::tooling::printable;

#[derive(Clone, Copy)]
pub(crate) enum Tone {
    Plain,
    Good,
    Doubtful,
    Bad,
}

impl Tone {
    fn style(self) -> Style {
        match self {
            Self::Plain => Style::new(),
            Self::Good => AnsiColor::Green.on_default(),
            Self::Doubtful => AnsiColor::Yellow.on_default(),
            Self::Bad => AnsiColor::Red.on_default(),
        }
    }
}

/// Aligned columns. Each row colours its first cell.
#[derive(Default)]
pub(crate) struct Table(Vec<Row>);

struct Row {
    tone: Tone,
    cells: Vec<String>,
}

impl Table {
    pub(crate) fn row(&mut self, tone: Tone, cells: &[&str]) {
        let cells = cells.iter().map(|cell| printable(cell)).collect();
        self.0.push(Row { tone, cells });
    }

    pub(crate) fn print(&self) -> io::Result<()> {
        let widths = self.widths();
        let mut text = String::new();
        for row in &self.0 {
            let mut line = String::new();
            let mut style = row.tone.style();
            for (cell, width) in row.cells.iter().zip(&widths) {
                // `format!` would panic on a width above 65,535.
                let padding = " ".repeat(width.saturating_sub(cell.chars().count()));
                line += &format!("{style}{cell}{style:#}{padding}  ");
                style = Style::new();
            }
            text += line.trim_end();
            text.push('\n');
        }
        print(&text)
    }

    fn widths(&self) -> Vec<usize> {
        let mut widths = Vec::new();
        for Row { cells, .. } in &self.0 {
            widths.resize(widths.len().max(cells.len()), 0);
            // A row's last cell may run on, so it widens no column.
            let bounded = &cells[..cells.len().saturating_sub(1)];
            for (width, cell) in widths.iter_mut().zip(bounded) {
                *width = cell.chars().count().max(*width);
            }
        }
        widths
    }
}

pub(crate) fn complain(label: &str, message: &str) {
    let _ = writeln!(io::stderr(), "{label}: {}", printable(message));
}

pub(crate) fn print_json(value: &impl Serialize) -> io::Result<()> {
    print(&(escape_json(&serde_json::to_string_pretty(value)?) + "\n"))
}

pub(crate) fn print_yaml(value: &Value) -> io::Result<()> {
    let yaml = serde_saphyr::to_string(value).map_err(io::Error::other)?;
    // The printer leaves bidirectional marks raw. JSON is YAML too, and can always escape them.
    let is_safe = yaml.split('\n').all(|line| printable(line) == line);
    if is_safe {
        print(&yaml)
    } else {
        print_json(value)
    }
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

/// anstream leaves colours out unless this is a terminal that wants them.
/// A reader that has seen enough, such as `head`, is no error.
fn print(text: &str) -> io::Result<()> {
    match anstream::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => written,
    }
}

/// The last part of a type URL, such as `Listener`.
pub(crate) fn short_type(type_url: &str) -> &str {
    type_url.rsplit(['.', '/']).next().unwrap_or_default()
}

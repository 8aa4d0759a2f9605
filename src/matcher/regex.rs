//! A compiled regex with RE2's meaning that must match the whole value.

use std::sync::Arc;

use regex_automata::meta;
use regex_automata::nfa::thompson::WhichCaptures;
use regex_syntax::hir::{HirKind, Literal};

use super::re2;
use crate::limits::Budget;

/// The lazy DFA's cache, per regex and thread. A peer chooses the input that fills it.
const CACHE_BYTES: usize = 128 << 10;

#[derive(Clone, Debug)]
pub(crate) struct Regex(Arc<Compiled>);

#[derive(Debug)]
struct Compiled {
    source: Box<str>,
    prefix: Box<str>,
    automaton: meta::Regex,
    class_cost: usize,
}

impl Regex {
    pub(crate) fn new(source: &str, mut size: Budget) -> Result<Self, String> {
        // The syntax tree takes far more memory than the text, and no limit applies until it is built.
        if source.len() > size.max() / 32 {
            return Err(size.exceeded().to_string());
        }
        let (translated, class_cost) = re2::translate(source)?;
        size.spend(class_cost).map_err(|exceeded| exceeded.to_string())?;
        let config = meta::Config::new()
            .nfa_size_limit(Some(size.max()))
            .hybrid_cache_capacity(CACHE_BYTES)
            .which_captures(WhichCaptures::Implicit)
            .onepass(false)
            .dfa(false);
        let whole = format!(r"\A(?:{translated})\z");
        match meta::Builder::new().configure(config).build(&whole) {
            Ok(automaton) => Ok(Self(Arc::new(Compiled {
                source: source.into(),
                prefix: literal_start(&whole),
                automaton,
                class_cost,
            }))),
            Err(error) if error.size_limit().is_some() => Err(size.exceeded().to_string()),
            Err(error) => {
                // The lines before the last one draw the translated pattern, which nobody wrote.
                let text = crate::error::with_sources(&error);
                Err(text.lines().last().unwrap_or_default().trim_start_matches("error: ").to_owned())
            }
        }
    }

    pub(crate) fn matches(&self, value: &[u8]) -> bool {
        // A stray byte must not defeat `.*` in a DENY rule.
        value.starts_with(self.prefix().as_bytes())
            && self.0.automaton.is_match(String::from_utf8_lossy(value).as_ref())
    }

    /// What every value that matches starts with. It may be empty.
    pub(crate) fn prefix(&self) -> &str {
        &self.0.prefix
    }

    pub(crate) fn source(&self) -> &str {
        &self.0.source
    }

    /// What it counts for against the limits, in bytes.
    pub(crate) fn cost(&self) -> usize {
        // What the automaton does not count: its own structures and its pool of caches.
        const FIXED_BYTES: usize = 4 << 10;
        self.0.automaton.memory_usage() + FIXED_BYTES + self.0.class_cost
    }
}

/// Only as far as it is ASCII: U+FFFD in a pattern also matches a stray byte.
fn literal_start(anchored: &str) -> Box<str> {
    let Ok(HirKind::Concat(parts)) = regex_syntax::parse(anchored).map(|pattern| pattern.into_kind()) else {
        return Box::default();
    };
    match parts.iter().map(|part| part.kind()).find(|part| !matches!(part, HirKind::Look(_))) {
        Some(HirKind::Literal(Literal(bytes))) => {
            bytes.iter().take_while(|byte| byte.is_ascii()).map(|&byte| char::from(byte)).collect()
        }
        _ => Box::default(),
    }
}

impl PartialEq for Regex {
    fn eq(&self, other: &Self) -> bool {
        self.0.source == other.0.source
    }
}

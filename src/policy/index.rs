//! Finds the first of many routes or policies that matches, without trying them all.

use foldhash::HashMap;

use crate::matcher::{Place, StringMatcher};

/// With this many entries or fewer, trying each is quicker than hashing.
pub(super) const FEW: usize = 4;

/// A path, or a prefix, that a request must have for an entry to match.
#[derive(Clone, Copy, Debug)]
pub(super) enum PathKey<'a> {
    Exact(&'a str),
    Prefix(&'a str),
}

impl<'a> PathKey<'a> {
    pub(super) fn of(matcher: &'a StringMatcher) -> Option<Self> {
        match matcher {
            StringMatcher::Text { place: Place::Whole, text, ignore_case: false } => Some(Self::Exact(text)),
            StringMatcher::Text { place: Place::Start, text, ignore_case: false } => Some(Self::Prefix(text)),
            _ => None,
        }
    }
}

/// Narrows the candidates by path. It never decides: each candidate is still tested in full.
#[derive(Debug)]
pub(super) enum PathIndex {
    Few(usize),
    Many(Box<Lists>),
}

/// Every list of entries is in ascending order.
#[derive(Debug, Default)]
pub(super) struct Lists {
    exact: HashMap<Box<[u8]>, Vec<u32>>,
    prefixes: HashMap<Box<[u8]>, Vec<u32>>,
    /// Ascending.
    prefix_lengths: Vec<usize>,
    any_path: Vec<u32>,
}

impl PathIndex {
    /// Each entry gives keys of which a request needs one, or `None` if any path may do.
    pub(super) fn new<'a>(entries: impl ExactSizeIterator<Item = Option<Vec<PathKey<'a>>>>) -> Self {
        if entries.len() <= FEW {
            return Self::Few(entries.len());
        }
        let mut lists = Lists::default();
        for (entry, keys) in (0..).zip(entries) {
            lists.any_path.extend(keys.is_none().then_some(entry));
            for key in keys.into_iter().flatten() {
                let (map, text) = match key {
                    PathKey::Exact(path) => (&mut lists.exact, path),
                    PathKey::Prefix(prefix) => (&mut lists.prefixes, prefix),
                };
                let list = map.entry(text.as_bytes().into()).or_default();
                // An entry that repeats a key must not draw a second test.
                if list.last() != Some(&entry) {
                    list.push(entry);
                }
            }
        }
        lists.prefix_lengths = lists.prefixes.keys().map(|prefix| prefix.len()).collect();
        lists.prefix_lengths.sort_unstable();
        lists.prefix_lengths.dedup();
        Self::Many(Box::new(lists))
    }

    /// The lowest entry that passes `test`.
    pub(super) fn first(&self, path: &str, mut test: impl FnMut(usize) -> bool) -> Option<usize> {
        let lists = match self {
            Self::Few(count) => return (0..*count).find(|&entry| test(entry)),
            Self::Many(lists) => lists,
        };
        let path = path.as_bytes();
        let prefixes = lists.prefix_lengths.iter().map_while(|&length| path.get(..length));
        let keyed = lists.exact.get(path).into_iter().chain(prefixes.filter_map(|prefix| lists.prefixes.get(prefix)));
        let mut best = None;
        for list in keyed.chain([&lists.any_path]) {
            let entries = list.iter().map(|&entry| entry as usize);
            let found = entries.take_while(|&entry| best.is_none_or(|best| entry < best)).find(|&entry| test(entry));
            best = found.or(best);
        }
        best
    }
}

/// A value that is computed from its neighbours, and so plays no part in comparing them.
#[derive(Debug)]
pub(super) struct Derived<T>(pub(super) T);

impl<T> PartialEq for Derived<T> {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

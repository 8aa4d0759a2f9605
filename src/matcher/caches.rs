//! The memory that regexes search with, under one bound for the process.
//!
//! A caller chooses the input that fills a lazy DFA's cache, and a policy may have thousands of
//! regexes.

use std::cell::RefCell;
use std::sync::atomic::{AtomicUsize, Ordering};

use foldhash::HashMap;
use regex_automata::{Input, meta};

/// Past this in all threads together, a thread whose caches grow drops them.
/// Spare capacity is not counted, and can take twice as much again.
const MAX_BYTES: usize = 16 << 20;

/// A thread keeps this much in any case, or one that holds the rest and sleeps would starve the
/// others.
const OWN_BYTES: usize = 1 << 20;

static TOTAL_BYTES: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    static CACHES: RefCell<Caches> = RefCell::default();
}

/// `id` stands for `regex`, and is never used for another.
pub(super) fn is_match(id: u64, regex: &meta::Regex, text: &str) -> bool {
    let input = Input::new(text).earliest(true);
    let cached = CACHES.try_with(|caches| caches.borrow_mut().is_match(id, regex, &input));
    match cached {
        Ok(is_match) => is_match,
        // The thread is ending, and its caches are gone.
        Err(_) => {
            let mut cache = regex.create_cache();
            regex.search_half_with(&mut cache, &input).is_some()
        }
    }
}

#[derive(Default)]
struct Caches {
    by_regex: HashMap<u64, Box<Counted>>,
    bytes: usize,
}

/// A cache, and its share of the total.
struct Counted {
    cache: meta::Cache,
    bytes: usize,
}

impl Caches {
    fn is_match(&mut self, id: u64, regex: &meta::Regex, input: &Input<'_>) -> bool {
        let create = || {
            Box::new(Counted {
                cache: regex.create_cache(),
                bytes: 0,
            })
        };
        let counted = self.by_regex.entry(id).or_insert_with(create);
        let is_match = regex.search_half_with(&mut counted.cache, input).is_some();
        let growth = counted.recount();
        self.bytes += growth;
        if growth > 0 && self.bytes > OWN_BYTES && TOTAL_BYTES.load(Ordering::Relaxed) > MAX_BYTES {
            *self = Self::default();
        }
        is_match
    }
}

impl Counted {
    /// Says how much the cache has grown. Its memory never shrinks.
    fn recount(&mut self) -> usize {
        let bytes_now = size_of::<Self>() + self.cache.memory_usage();
        let growth = bytes_now.saturating_sub(self.bytes);
        if growth > 0 {
            self.bytes += growth;
            TOTAL_BYTES.fetch_add(growth, Ordering::Relaxed);
        }
        growth
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        TOTAL_BYTES.fetch_sub(self.bytes, Ordering::Relaxed);
    }
}

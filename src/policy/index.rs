//! Finds the first of many routes or policies that matches, without trying them all.

use std::cmp::Reverse;
use std::hash::{BuildHasher, Hasher};

use foldhash::HashMap;
use foldhash::fast::RandomState;

use super::bits::{Bits, SparseBits};
use super::{HeaderKey, HeaderMatcher, Request};
use crate::matcher::{Place, StringMatcher, ValueMatcher};

/// With this many entries or fewer, trying each is quicker than hashing.
pub(super) const FEW: usize = 4;
/// Every request pays for every probe, so only the commonest ones on headers are made.
const MAX_HEADER_PROBES: usize = 8;

/// What a request must have for an entry to match. The entry may ask for more.
pub(super) enum Need<'a> {
    Nothing,
    Text(Key<'a>),
    All(Vec<Self>),
    Any(Vec<Self>),
}

type Key<'a> = (Probe<&'a HeaderKey>, &'a str);

/// Where in a request a text is looked for, and how.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Probe<F> {
    field: F,
    place: Place,
    ignore_case: bool,
}

impl<'a> Need<'a> {
    pub(super) fn path(matcher: &'a StringMatcher) -> Self {
        static PATH: HeaderKey = HeaderKey::Path;
        Self::text(&PATH, matcher)
    }

    pub(super) fn header(header: &'a HeaderMatcher) -> Self {
        match &header.value {
            ValueMatcher::String(matcher) if !header.invert => Self::text(&header.key, matcher),
            _ => Self::Nothing,
        }
    }

    fn text(field: &'a HeaderKey, matcher: &'a StringMatcher) -> Self {
        match *matcher {
            StringMatcher::Text {
                place,
                ref text,
                ignore_case,
            } if place != Place::Anywhere => Self::Text((
                Probe {
                    field,
                    place,
                    ignore_case,
                },
                text,
            )),
            StringMatcher::Regex(ref regex) if !regex.prefix().is_empty() => Self::Text((
                Probe {
                    field,
                    place: Place::Start,
                    ignore_case: false,
                },
                regex.prefix(),
            )),
            _ => Self::Nothing,
        }
    }

    fn for_each_key(&self, visit: &mut impl FnMut(Key<'a>)) {
        match self {
            Self::Nothing => {}
            Self::Text(key) => visit(*key),
            Self::All(needs) | Self::Any(needs) => {
                needs.iter().for_each(|need| need.for_each_key(visit))
            }
        }
    }

    /// The cheapest keys of which a request needs one, and their cost. `None` if any request may do.
    fn cheapest(&self, cost: &impl Fn(&Key<'a>) -> Option<usize>) -> Option<(usize, Vec<Key<'a>>)> {
        match self {
            Self::Nothing => None,
            Self::Text(key) => Some((cost(key)?, vec![*key])),
            Self::All(needs) => needs
                .iter()
                .filter_map(|need| need.cheapest(cost))
                .min_by_key(|choice| choice.0),
            Self::Any(needs) => needs
                .iter()
                .try_fold((0, Vec::new()), |(total, mut all), need| {
                    let (cost, keys) = need.cheapest(cost)?;
                    all.extend(keys);
                    Some((total + cost, all))
                }),
        }
    }
}

/// Narrows the candidates by the whole, the start or the end of the path or of a header. It never
/// decides: each candidate is still tested in full, so it does no harm if two texts hash alike.
#[derive(Debug)]
pub(super) enum Index {
    Few(usize),
    Many(Box<Lists>),
}

#[derive(Debug, Default)]
pub(super) struct Lists {
    /// Each with the lengths of its texts, in ascending order.
    probes: Vec<(Probe<HeaderKey>, Vec<usize>)>,
    /// By the hash of a probe's number and a text.
    keyed: HashMap<u64, SparseBits>,
    hasher: RandomState,
    unkeyed: SparseBits,
}

impl Index {
    pub(super) fn new<'a>(entries: impl ExactSizeIterator<Item = Need<'a>>) -> Self {
        if entries.len() <= FEW {
            return Self::Few(entries.len());
        }
        let needs: Vec<_> = entries.collect();
        let cost = costs(&needs);
        let mut lists = Lists::default();
        for (entry, need) in needs.iter().enumerate() {
            match need.cheapest(&cost) {
                Some((_, keys)) => keys.into_iter().for_each(|key| lists.insert(key, entry)),
                None => lists.unkeyed.push(entry),
            }
        }
        for (_, lengths) in &mut lists.probes {
            lengths.sort_unstable();
            lengths.dedup();
            lengths.shrink_to_fit();
        }
        Self::Many(Box::new(lists))
    }

    /// The lowest entry that is in `among`, if that is given, and passes `test`.
    pub(super) fn first(
        &self,
        request: &Request<'_>,
        among: Option<&Bits>,
        mut test: impl FnMut(usize) -> bool,
    ) -> Option<usize> {
        let lists = match self {
            Self::Few(count) => {
                return (0..*count)
                    .find(|&entry| among.is_none_or(|among| among.contains(entry)) && test(entry));
            }
            Self::Many(lists) => lists,
        };
        let mut best = None;
        lists.for_each_candidate_list(request, |list| {
            best = list
                .first(best.unwrap_or(usize::MAX), among, &mut test)
                .or(best)
        });
        best
    }
}

/// A key costs as many tests as there are entries that share it. One that is not probed has no cost.
fn costs<'a>(needs: &[Need<'a>]) -> impl Fn(&Key<'a>) -> Option<usize> + use<'a> {
    let (mut sharers, mut uses) = (
        HashMap::<Key<'a>, usize>::default(),
        HashMap::<_, usize>::default(),
    );
    for need in needs {
        need.for_each_key(&mut |key| {
            *sharers.entry(key).or_default() += 1;
            *uses.entry(key.0).or_default() += 1;
        });
    }
    let mut probed: Vec<_> = uses
        .into_iter()
        .filter(|(probe, _)| !matches!(probe.field, HeaderKey::Path | HeaderKey::Target))
        .collect();
    probed.sort_unstable_by_key(|(_, uses)| Reverse(*uses));
    probed.truncate(MAX_HEADER_PROBES);
    move |key| match key.0.field {
        HeaderKey::Path | HeaderKey::Target => sharers.get(key).copied(),
        // A header has to be found first, so it must do clearly better than the path.
        _ => sharers
            .get(key)
            .map(|count| count + FEW)
            .filter(|_| probed.iter().any(|(probe, _)| *probe == key.0)),
    }
}

impl Lists {
    fn insert(
        &mut self,
        (
            Probe {
                field,
                place,
                ignore_case,
            },
            text,
        ): Key<'_>,
        entry: usize,
    ) {
        let probe = Probe {
            field: field.clone(),
            place,
            ignore_case,
        };
        let number = self
            .probes
            .iter()
            .position(|(known, _)| *known == probe)
            .unwrap_or_else(|| {
                self.probes.push((probe, Vec::new()));
                self.probes.len() - 1
            });
        self.probes[number].1.push(text.len());
        self.keyed
            .entry(self.hash(number, text.as_bytes()))
            .or_default()
            .push(entry);
    }

    fn for_each_candidate_list(&self, request: &Request<'_>, mut visit: impl FnMut(&SparseBits)) {
        for (number, (probe, lengths)) in self.probes.iter().enumerate() {
            // A matcher may treat a missing header as empty.
            let value = request.header(&probe.field).unwrap_or_default();
            let shortest = if probe.place == Place::Whole {
                value.len()
            } else {
                0
            };
            let lengths = &lengths[lengths.partition_point(|&length| length < shortest)..];
            for &length in lengths.iter().take_while(|&&length| length <= value.len()) {
                let part = if probe.place == Place::End {
                    &value[value.len() - length..]
                } else {
                    &value[..length]
                };
                self.keyed
                    .get(&self.hash(number, part))
                    .inspect(|list| visit(list));
            }
        }
        visit(&self.unkeyed);
    }

    fn hash(&self, probe: usize, text: &[u8]) -> u64 {
        let mut hasher = self.hasher.build_hasher();
        hasher.write_usize(probe);
        if self.probes[probe].0.ignore_case {
            text.iter()
                .for_each(|byte| hasher.write_u8(byte.to_ascii_lowercase()));
        } else {
            hasher.write(text);
        }
        hasher.finish()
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

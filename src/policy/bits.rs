//! Sets of entry numbers, which are intersected 64 at a time.

/// For a set that may have most of the entries.
#[derive(Debug)]
pub(super) struct Bits(Box<[u64]>);

impl Bits {
    pub(super) fn new(count: usize) -> Self {
        Self(vec![0; count.div_ceil(64)].into())
    }

    pub(super) fn insert(&mut self, entry: usize) {
        self.0[entry / 64] |= 1 << (entry % 64);
    }

    pub(super) fn contains(&self, entry: usize) -> bool {
        self.0[entry / 64] & (1 << (entry % 64)) != 0
    }
}

/// Only the words that are not zero, each after its position.
#[derive(Debug, Default)]
pub(super) struct SparseBits(Vec<(usize, u64)>);

impl SparseBits {
    /// `entry` must not be below any that is in the set.
    pub(super) fn push(&mut self, entry: usize) {
        match self.0.last_mut() {
            Some((position, word)) if *position == entry / 64 => *word |= 1 << (entry % 64),
            None => self.0 = vec![(entry / 64, 1 << (entry % 64))],
            Some(_) => self.0.push((entry / 64, 1 << (entry % 64))),
        }
    }

    /// The lowest entry below `end` that is also in `among`, if that is given, and passes `test`.
    pub(super) fn first(
        &self,
        end: usize,
        among: Option<&Bits>,
        mut test: impl FnMut(usize) -> bool,
    ) -> Option<usize> {
        for &(position, word) in &self.0 {
            let mut word = among.map_or(word, |among| word & among.0[position]);
            while word != 0 {
                let entry = position * 64 + word.trailing_zeros() as usize;
                if entry >= end {
                    return None;
                }
                if test(entry) {
                    return Some(entry);
                }
                word &= word - 1;
            }
        }
        None
    }
}

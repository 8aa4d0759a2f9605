//! Longest-prefix matching by binary search over sorted, disjoint address ranges.

use super::table::Next;

/// Each range runs from its start up to the next one's. Together they cover the address family,
/// unless there are none.
#[derive(Debug, Default)]
pub(super) struct Ranges<A> {
    starts: Box<[A]>,
    targets: Box<[Next]>,
}

impl<A: Copy + Default + Ord + Into<u128> + TryFrom<u128>> Ranges<A> {
    /// Flattens prefixes, given as first and last address and sorted with the wider one first.
    pub(super) fn new(prefixes: impl Iterator<Item = (A, A, Next)>, otherwise: Next) -> Self {
        let mut flat: Vec<(A, Next)> = Vec::new();
        let mut begin = |start: A, target: Next| {
            if flat.is_empty() {
                flat.push((A::default(), otherwise));
            }
            flat.pop_if(|last| last.0 == start);
            if flat.last().is_none_or(|last| last.1 != target) {
                flat.push((start, target));
            }
        };
        // The prefixes that contain the current position, widest first.
        let mut enclosing: Vec<(A, Next)> = Vec::new();
        for prefix in prefixes.map(Some).chain([None]) {
            while let Some((last, _)) = enclosing.pop_if(|(last, _)| prefix.is_none_or(|(first, ..)| *last < first)) {
                if let Some(after) = last.into().checked_add(1).and_then(|after| A::try_from(after).ok()) {
                    begin(after, enclosing.last().map_or(otherwise, |outer| outer.1));
                }
            }
            if let Some((first, last, target)) = prefix {
                begin(first, target);
                enclosing.push((last, target));
            }
        }
        Self { starts: flat.iter().map(|range| range.0).collect(), targets: flat.iter().map(|range| range.1).collect() }
    }

    #[inline]
    pub(super) fn get(&self, address: A) -> Option<Next> {
        let after = self.starts.partition_point(|start| *start <= address);
        self.targets.get(after.checked_sub(1)?).copied()
    }

    pub(super) fn targets(&self) -> &[Next] {
        &self.targets
    }
}

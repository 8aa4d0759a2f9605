//! Longest-prefix matching by searching sorted, disjoint address ranges.

use super::table::Next;

/// Each range runs from its start up to the next one's. Together they cover the address family,
/// unless there are none.
///
/// They are searched `BLOCK` at a time, which is as many as fill a cache line. A plain binary search
/// over 100,000 chains spends most of its time on cache misses.
#[derive(Debug, Default)]
pub(super) struct Ranges<A, const BLOCK: usize> {
    /// The last level is the starts. Each level above has the first of every block of the one below.
    levels: Box<[Box<[A]>]>,
    targets: Box<[Next]>,
}

impl<A: Copy + Default + Ord + Into<u128> + TryFrom<u128>, const BLOCK: usize> Ranges<A, BLOCK> {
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
            while let Some((last, _)) =
                enclosing.pop_if(|(last, _)| prefix.is_none_or(|(first, ..)| *last < first))
            {
                if let Some(after) = last
                    .into()
                    .checked_add(1)
                    .and_then(|after| A::try_from(after).ok())
                {
                    begin(after, enclosing.last().map_or(otherwise, |outer| outer.1));
                }
            }
            if let Some((first, last, target)) = prefix {
                begin(first, target);
                enclosing.push((last, target));
            }
        }
        let starts = Some(flat.iter().map(|range| range.0).collect::<Vec<A>>())
            .filter(|starts| !starts.is_empty());
        let summarise = |level: &Vec<A>| {
            (level.len() > BLOCK).then(|| level.iter().copied().step_by(BLOCK).collect())
        };
        let mut levels: Box<[_]> = std::iter::successors(starts, summarise)
            .map(Vec::into_boxed_slice)
            .collect();
        levels.reverse();
        Self {
            levels,
            targets: flat.iter().map(|range| range.1).collect(),
        }
    }

    #[inline]
    pub(super) fn get(&self, address: A) -> Option<Next> {
        let mut position = 0;
        for level in &self.levels {
            let rest = level.get(position * BLOCK..)?;
            let count = |starts: &[A]| {
                starts
                    .iter()
                    .map(|start| u32::from(*start <= address))
                    .sum::<u32>() as usize
            };
            // Every block that is searched starts at or below the address.
            let passed = match rest.first_chunk::<BLOCK>() {
                // IPv4 addresses are compared by vector instructions, which want a whole block.
                Some(block) if size_of::<A>() == 4 => count(block).checked_sub(1)?,
                Some(block) => count(&block[1..]),
                None => rest
                    .partition_point(|start| *start <= address)
                    .checked_sub(1)?,
            };
            position = position * BLOCK + passed;
        }
        self.targets.get(position).copied()
    }

    pub(super) fn targets(&self) -> &[Next] {
        &self.targets
    }
}

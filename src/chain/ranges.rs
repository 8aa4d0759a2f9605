//! Longest-prefix matching by searching sorted, disjoint address ranges.

use super::table::Next;

/// Each range runs from its start up to the next one's. Together they cover the address family,
/// unless there are none.
///
/// They are searched `BLOCK` at a time, which is as many as fill a cache line. A plain binary
/// search over 100,000 chains spends most of its time on cache misses.
#[derive(Debug, Default)]
pub(super) struct Ranges<A, const BLOCK: usize> {
    /// The last level is the starts. Each level above has the first of every block of the one
    /// below.
    levels: Box<[Box<[A]>]>,
    targets: Box<[Next]>,
}

/// A CIDR prefix, as its first and last address, and where it leads.
pub(super) struct Prefix<A> {
    pub(super) first: A,
    pub(super) last: A,
    pub(super) target: Next,
}

impl<A: Copy + Default + Ord + Into<u128> + TryFrom<u128>, const BLOCK: usize> Ranges<A, BLOCK> {
    /// `prefixes` are sorted by their first address, and then with the wider one first.
    pub(super) fn new(prefixes: impl Iterator<Item = Prefix<A>>, otherwise: Next) -> Self {
        let ranges = Self::flatten(prefixes, otherwise);
        let starts = ranges.iter().map(|range| range.start).collect();
        Self {
            levels: Self::levels_over(starts),
            targets: ranges.iter().map(|range| range.target).collect(),
        }
    }

    /// Sweeps up through the addresses. A range begins wherever a prefix begins or has just ended.
    fn flatten(prefixes: impl Iterator<Item = Prefix<A>>, otherwise: Next) -> Vec<FlatRange<A>> {
        let mut sweep = Sweep {
            ranges: Vec::new(),
            enclosing: Vec::new(),
            otherwise,
        };
        for prefix in prefixes {
            sweep.leave_while(|inner| inner.last < prefix.first);
            sweep.begin_range(prefix.first, prefix.target);
            sweep.enclosing.push(prefix);
        }
        sweep.leave_while(|_| true);
        sweep.ranges
    }

    fn levels_over(starts: Vec<A>) -> Box<[Box<[A]>]> {
        if starts.is_empty() {
            return Box::default();
        }
        let mut levels = Vec::new();
        let mut level = starts;
        while level.len() > BLOCK {
            let above: Vec<A> = level.iter().copied().step_by(BLOCK).collect();
            levels.push(level.into_boxed_slice());
            level = above;
        }
        levels.push(level.into_boxed_slice());
        levels.reverse();
        levels.into_boxed_slice()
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

/// The state of flattening nested prefixes into disjoint ranges.
struct Sweep<A> {
    ranges: Vec<FlatRange<A>>,
    /// The prefixes that contain the current position, widest first.
    enclosing: Vec<Prefix<A>>,
    /// Where an address outside every prefix leads.
    otherwise: Next,
}

struct FlatRange<A> {
    start: A,
    target: Next,
}

impl<A: Copy + Default + Ord + Into<u128> + TryFrom<u128>> Sweep<A> {
    /// Leaves the prefixes that have ended, innermost first. After each, the one around it resumes.
    fn leave_while(&mut self, has_ended: impl Fn(&Prefix<A>) -> bool) {
        while let Some(ended) = self.enclosing.pop_if(|inner| has_ended(&*inner)) {
            let Some(after) = Self::address_after(ended.last) else {
                continue;
            };
            let target = match self.enclosing.last() {
                Some(outer) => outer.target,
                None => self.otherwise,
            };
            self.begin_range(after, target);
        }
    }

    fn begin_range(&mut self, start: A, target: Next) {
        // The ranges must cover the family from its lowest address.
        if self.ranges.is_empty() {
            self.ranges.push(FlatRange {
                start: A::default(),
                target: self.otherwise,
            });
        }
        // A range with the same start would be left with no address.
        self.ranges.pop_if(|last| last.start == start);
        if self.ranges.last().is_none_or(|last| last.target != target) {
            self.ranges.push(FlatRange { start, target });
        }
    }

    /// `None` for the highest address of the family.
    fn address_after(address: A) -> Option<A> {
        let number: u128 = address.into();
        A::try_from(number.checked_add(1)?).ok()
    }
}

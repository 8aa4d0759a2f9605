//! Sets of RBAC policies, and what each connection remembers about them.

mod audit;
mod rule;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use arc_swap::ArcSwapOption;

pub(crate) use self::audit::{Audit, StdoutLogger};
pub use self::audit::{AuditEvent, AuditLogger};
pub(crate) use self::rule::Rule;
use crate::matcher::StringMatcher;
use crate::peer::Peer;
use crate::policy::bits::Bits;
use crate::policy::head::ElementCache;
use crate::policy::index::{Derived, FEW, Index, Need};
use crate::policy::{Decision, Observer, Rejection, Request};

/// How many rule sets a connection remembers. Past that the oldest is worked out again.
const MAX_MEMOS: usize = 16;

/// An RBAC filter's configuration, or an override that replaces it.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct RbacFilter {
    pub(crate) rules: Option<Box<Rbac>>,
    pub(crate) shadow_rules: Option<Box<Rbac>>,
}

/// With this, `Arc` sees at a glance that a filter taken over from the last update is unchanged.
impl Eq for RbacFilter {}

/// One set of RBAC rules' answer to one request.
#[derive(Clone, Copy)]
#[cfg_attr(
    not(feature = "cli"),
    expect(dead_code, reason = "only `explain` asks what was judged")
)]
pub(crate) struct Verdict<'a> {
    pub(crate) request: &'a Request<'a>,
    pub(crate) peer: &'a Peer,
    pub(crate) filter: &'a Arc<str>,
    pub(crate) rules: &'a Rbac,
    pub(crate) shadow: bool,
    pub(crate) matched: Option<&'a Arc<str>>,
    pub(crate) allowed: bool,
}

impl RbacFilter {
    pub(in crate::policy) fn decide(
        &self,
        name: &Arc<str>,
        request: &Request<'_>,
        caller: &Caller,
        observer: &mut impl Observer,
    ) -> Decision {
        let mut allows = |rules: &Rbac, shadow| {
            let matched = rules.first_match(request, caller);
            let allowed = matched.is_some() == rules.allows_on_match;
            observer.verdict(Verdict {
                request,
                peer: &caller.peer,
                filter: name,
                rules,
                shadow,
                matched,
                allowed,
            });
            allowed
        };
        // First, so that they are counted for a request that is then denied.
        if let Some(shadow_rules) = &self.shadow_rules {
            allows(shadow_rules, true);
        }
        match &self.rules {
            Some(rules) if !allows(rules, false) => Decision::Reject(Rejection::Denied),
            _ => Decision::Allow,
        }
    }

    /// Those of the shadow rules, and then those that are enforced.
    pub(crate) fn policies(&self) -> impl Iterator<Item = &RbacPolicy> {
        let sets = self.shadow_rules.iter().chain(&self.rules);
        sets.flat_map(|rules| &rules.policies)
    }
}

#[derive(Debug, PartialEq)]
pub(crate) struct Rbac {
    /// True for `ALLOW`, false for `DENY`.
    pub(crate) allows_on_match: bool,
    /// In order of name.
    pub(crate) policies: Box<[RbacPolicy]>,
    pub(crate) audit: Audit,
    index: Derived<Index>,
    /// Names this set in memos. `None` if a memo would save nothing.
    memo_id: Derived<Option<u64>>,
}

#[derive(Debug, PartialEq)]
pub(crate) struct RbacPolicy {
    pub(crate) name: Arc<str>,
    pub(crate) permissions: Rule,
    pub(crate) principals: Rule,
}

impl RbacPolicy {
    pub(crate) fn contains(&self, test: impl Fn(&Rule) -> bool) -> bool {
        self.permissions.contains(&test) || self.principals.contains(&test)
    }
}

impl Rbac {
    pub(crate) fn new(allows_on_match: bool, mut policies: Vec<RbacPolicy>, audit: Audit) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        policies.sort_unstable_by(|a, b| a.name.cmp(&b.name));
        let needs = policies
            .iter()
            .map(|policy| Need::All(vec![policy.permissions.need(), policy.principals.need()]));
        let index = Derived(Index::new(needs));
        let is_regex =
            |rule: &Rule| matches!(rule, Rule::Authenticated(Some(StringMatcher::Regex(_))));
        let costly =
            policies.len() > FEW || policies.iter().any(|policy| policy.contains(is_regex));
        let memo_id = Derived(costly.then(|| NEXT_ID.fetch_add(1, Ordering::Relaxed)));
        Self {
            allows_on_match,
            policies: policies.into(),
            audit,
            index,
            memo_id,
        }
    }

    /// The name of the first policy that matches.
    fn first_match(&self, request: &Request<'_>, caller: &Caller) -> Option<&Arc<str>> {
        let holds = |rule: &Rule| rule.holds(&caller.peer, Some(request)) == Some(true);
        let matches = |index: usize, principals_hold: bool| {
            let policy = &self.policies[index];
            holds(&policy.permissions) && (principals_hold || holds(&policy.principals))
        };
        let index = match self.memo_id.0 {
            None => self
                .index
                .0
                .first(request, None, |index| matches(index, false)),
            Some(id) => caller.with_memo(id, self, |memo| {
                let matches = |index| matches(index, memo.principals_hold.contains(index));
                match &memo.few {
                    Some(few) => few.iter().copied().find(|&index| matches(index)),
                    None => self.index.0.first(request, Some(&memo.possible), matches),
                }
            }),
        };
        index.map(|index| &self.policies[index].name)
    }
}

/// The peer of one connection. Whatever depends on it alone is decided once per set of rules.
#[derive(Debug)]
pub(crate) struct Caller {
    pub(crate) peer: Peer,
    pub(in crate::policy) element: ElementCache,
    memos: ArcSwapOption<Vec<(u64, Arc<Memo>)>>,
}

impl Caller {
    pub(crate) fn new(peer: Peer) -> Self {
        Self {
            peer,
            element: ElementCache::default(),
            memos: ArcSwapOption::empty(),
        }
    }

    fn with_memo<T>(&self, id: u64, rules: &Rbac, read: impl FnOnce(&Memo) -> T) -> T {
        let known = self.memos.load();
        let known = known.as_deref().map_or(&[][..], Vec::as_slice);
        if let Some((_, memo)) = known.iter().find(|(known, _)| *known == id) {
            return read(memo);
        }
        // If two requests race here one memo is lost, and is worked out again.
        let memo = Arc::new(Memo::new(rules, &self.peer));
        let newest_first = [(id, memo.clone())]
            .into_iter()
            .chain(known.iter().cloned());
        self.memos
            .store(Some(Arc::new(newest_first.take(MAX_MEMOS).collect())));
        read(&memo)
    }
}

#[derive(Debug)]
struct Memo {
    /// The policies that some request on this connection could match.
    possible: Bits,
    /// The same as a list, when it is short.
    few: Option<Box<[usize]>>,
    /// The policies whose principals hold for every request on this connection.
    principals_hold: Bits,
}

impl Memo {
    fn new(rules: &Rbac, peer: &Peer) -> Self {
        let count = rules.policies.len();
        let (mut possible, mut principals_hold) = (Bits::new(count), Bits::new(count));
        for (index, policy) in rules.policies.iter().enumerate() {
            let principals = policy.principals.holds(peer, None);
            if principals != Some(false) && policy.permissions.holds(peer, None) != Some(false) {
                possible.insert(index);
            }
            if principals == Some(true) {
                principals_hold.insert(index);
            }
        }
        let first: Vec<_> = (0..count)
            .filter(|&index| possible.contains(index))
            .take(FEW + 1)
            .collect();
        Self {
            few: (first.len() <= FEW).then(|| first.into()),
            possible,
            principals_hold,
        }
    }
}

//! Sets of RBAC policies (gRFC A41).

mod audit;
mod memo;
mod rule;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

pub(crate) use self::audit::{Audit, StdoutLogger};
pub use self::audit::{AuditEvent, AuditLogger};
pub(crate) use self::memo::Caller;
pub(crate) use self::rule::Rule;
use crate::matcher::StringMatcher;
use crate::peer::Peer;
use crate::policy::index::{Derived, FEW, Index, Need};
use crate::policy::{Decision, Observer, Rejection, Request};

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
        // A fixed order, so that the same policy is always the one that is reported.
        policies.sort_unstable_by(|a, b| a.name.cmp(&b.name));
        let needs = policies
            .iter()
            .map(|policy| Need::All(vec![policy.permissions.need(), policy.principals.need()]));
        let index = Derived(Index::new(needs));
        let memo_id =
            Derived(is_costly(&policies).then(|| NEXT_ID.fetch_add(1, Ordering::Relaxed)));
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
        let index = &self.index.0;
        let first = match self.memo_id.0 {
            None => index.first(request, None, |at| matches(at, false)),
            Some(id) => caller.with_memo(id, self, |memo| {
                let matches = |at| matches(at, memo.principals_hold.contains(at));
                match &memo.few {
                    Some(few) => few.iter().copied().find(|&at| matches(at)),
                    None => index.first(request, Some(&memo.possible), matches),
                }
            }),
        };
        first.map(|at| &self.policies[at].name)
    }
}

/// Whether a memo would save work: there are many policies, or a regex on the caller's identity.
fn is_costly(policies: &[RbacPolicy]) -> bool {
    let is_regex = |rule: &Rule| matches!(rule, Rule::Authenticated(Some(StringMatcher::Regex(_))));
    policies.len() > FEW || policies.iter().any(|policy| policy.contains(is_regex))
}

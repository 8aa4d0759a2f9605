//! The HTTP filters (gRFC A39).
//!
//! No match on [`Filter`] has a `_` arm, here or elsewhere. So a new filter does not compile until
//! every place that must know of it does.

pub(super) mod rbac;

use std::sync::Arc;

use self::rbac::RbacFilter;

/// A filter's configuration. It is a value: it never changes, and holds no state.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Filter {
    Rbac(Arc<RbacFilter>),
}

/// A filter, under the name that its overrides and its counters use.
#[derive(Debug, PartialEq)]
pub(crate) struct NamedFilter {
    pub(crate) name: Arc<str>,
    pub(crate) filter: Filter,
}

impl Filter {
    /// Whether it is asked again about a running RPC when the policy changes. It must then spend
    /// nothing, and give an answer that does not depend on the time.
    pub(super) fn judges_running_rpcs(&self) -> bool {
        match self {
            Self::Rbac(_) => true,
        }
    }

    pub(super) fn as_rbac(&self) -> Option<&RbacFilter> {
        match self {
            Self::Rbac(rbac) => Some(rbac),
        }
    }
}

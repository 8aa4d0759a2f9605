//! Keeps the counters' labels within what the configuration in force names.

use foldhash::HashSet;

use super::ActiveConfig;
use crate::listener::report::Report;
use crate::policy::{RbacFilter, RouteSource};
use crate::resource::FilterChain;

/// The live labels are gathered with no lock held, and only if there are any to check.
pub(super) fn forget_stale(report: &Report, config: &ActiveConfig) {
    if report.counters().has_chain_labels() {
        let live: HashSet<_> = config.listener.chains().map(FilterChain::name).collect();
        report.counters().retain_chains(|name| live.contains(name));
    }
    if report.counters().has_policy_labels() {
        let live = policy_labels(config);
        report
            .counters()
            .retain_policies(|key| live.contains(&(&*key.filter, key.policy.as_deref())));
    }
}

/// Each filter's name with each of its policies, and with none.
fn policy_labels(config: &ActiveConfig) -> HashSet<(&str, Option<&str>)> {
    let mut labels = HashSet::default();
    for (name, filter) in rbac_filters(config) {
        labels.insert((name, None));
        for policy in filter.policies() {
            labels.insert((name, Some(&*policy.name)));
        }
    }
    labels
}

/// The chains' own, and every override.
fn rbac_filters(config: &ActiveConfig) -> Vec<(&str, &RbacFilter)> {
    let mut filters = Vec::new();
    for settings in &config.listener.parts.distinct_http {
        filters.extend(settings.rbac_filters());
        if let RouteSource::Inline(table) = &settings.routes {
            filters.extend(table.overrides());
        }
    }
    for routes in config.routes.values().flatten() {
        filters.extend(routes.table.overrides());
    }
    filters
}

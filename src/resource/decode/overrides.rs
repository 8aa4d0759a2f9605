//! `typed_per_filter_config`, on virtual hosts and routes (gRFC A39).

use std::collections::HashMap;

use super::filter::ConfigKind;
use super::{Decoder, Locate, Result, invalid};
use crate::policy::{OverrideKeys, Overrides, RbacFilter};
use crate::resource::pb;

const FILTER_CONFIG: &str = "envoy.config.route.v3.FilterConfig";
const OVERRIDES: &str = "typed_per_filter_config";

enum Override {
    Rbac(RbacFilter),
    ClientOnly,
    Ignored,
}

impl Decoder<'_> {
    pub(super) fn overrides(
        &mut self,
        configs: &HashMap<String, pb::Any>,
        keys: &mut OverrideKeys,
    ) -> Result<Overrides> {
        if configs.is_empty() {
            return Ok(Overrides::default());
        }
        let mut overrides = Vec::new();
        for (name, any) in sorted(configs) {
            let decoded = self
                .filter_override(any)
                .at(format_args!("{OVERRIDES}[{name:?}]"))?;
            match decoded {
                Override::Rbac(filter) => {
                    let unused = keys.rbac.len() as u32;
                    let key = *keys.rbac.entry(name.as_str().into()).or_insert(unused);
                    overrides.push((key, filter));
                }
                Override::ClientOnly => {
                    keys.client_only.insert(name.as_str().into());
                }
                Override::Ignored => {}
            }
        }
        overrides.sort_unstable_by_key(|entry| entry.0);
        Ok(Overrides(overrides.into()))
    }

    fn filter_override(&mut self, any: &pb::Any) -> Result<Override> {
        let (any, is_optional) = self.unwrap_override(any)?;
        match self.classify(&any)? {
            (ConfigKind::RbacOverride, _) => {
                let config: pb::rbac_filter::RbacPerRoute = self.decode(&any.value)?;
                let rbac = config.rbac.unwrap_or_default();
                let filter = self.rbac_filter(rbac).at("rbac")?;
                Ok(Override::Rbac(filter))
            }
            (ConfigKind::Rbac | ConfigKind::Router, name) => {
                invalid(format_args!("{name} cannot be used as an override"))
            }
            (ConfigKind::ClientOnly, _) => Ok(Override::ClientOnly),
            (ConfigKind::Unknown, _) if is_optional => Ok(Override::Ignored),
            (ConfigKind::Unknown, name) => invalid(format_args!(
                "{name:?} is not supported, and is_optional is false"
            )),
        }
    }

    /// A skipped route's requests go to a later one, and so would escape its override.
    pub(super) fn check_skipped(&self, configs: &HashMap<String, pb::Any>) -> Result<()> {
        self.reject_guards(
            configs,
            "gRFC A28 skips a route with this action, so its RBAC override would not apply",
        )
    }

    /// A route that is widened, because `field` of its match is ignored, would apply its own
    /// override to other requests, or hide a later one.
    pub(super) fn check_widened(
        &self,
        configs: &HashMap<String, pb::Any>,
        field: &str,
    ) -> Result<()> {
        if self.first_guard(configs).is_none() {
            return Ok(());
        }
        invalid(format_args!(
            "match.{field} of this or an earlier route is not supported, \
             and ignoring it would change which requests this RBAC override applies to"
        ))
        .at(OVERRIDES)
    }

    /// For overrides that are never read: an authorization policy must not vanish.
    pub(super) fn reject_guards(
        &self,
        configs: &HashMap<String, pb::Any>,
        reason: &str,
    ) -> Result<()> {
        match self.first_guard(configs) {
            Some(name) => invalid(reason).at(format_args!("{OVERRIDES}[{name:?}]")),
            None => Ok(()),
        }
    }

    /// The name of the first override that can keep a caller out. One that cannot be read might.
    fn first_guard<'c>(&self, configs: &'c HashMap<String, pb::Any>) -> Option<&'c String> {
        for (name, any) in sorted(configs) {
            if !self.is_harmless(any) {
                return Some(name);
            }
        }
        None
    }

    fn is_harmless(&self, any: &pb::Any) -> bool {
        let Ok((config, _)) = self.unwrap_override(any) else {
            return false;
        };
        self.classify(&config).is_ok_and(|(kind, _)| !kind.guards())
    }

    /// The config inside any `FilterConfig`, and whether it is optional.
    fn unwrap_override(&self, any: &pb::Any) -> Result<(pb::Any, bool)> {
        if pb::type_name(&any.type_url) != FILTER_CONFIG {
            return Ok((any.clone(), false));
        }
        let wrapper: pb::route::FilterConfig = self.decode(&any.value)?;
        Ok((wrapper.config.unwrap_or_default(), wrapper.is_optional))
    }
}

/// A map's order varies, and neither the compiled value nor the error may.
fn sorted(configs: &HashMap<String, pb::Any>) -> Vec<(&String, &pb::Any)> {
    let mut configs = Vec::from_iter(configs);
    configs.sort_unstable_by_key(|(name, _)| *name);
    configs
}

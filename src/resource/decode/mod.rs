//! The validation rules, a file for each kind of message.

mod chain_match;
mod http;
mod invalid;
mod listener;
mod matcher;
mod rbac;
mod routes;
mod tls;
mod wire;

use foldhash::HashMap;

use self::invalid::{Invalid, Locate, each, invalid, reject_if_set};
use super::pb;
use super::validator::Settings;
use crate::limits::{Budget, Limit};
use crate::matcher::Regex;

type Result<T> = std::result::Result<T, Invalid>;

/// The state of validating one resource.
pub(super) struct Decoder<'a> {
    settings: &'a Settings,
    match_entries: Budget,
    routes: Budget,
    policies: Budget,
    regex_bytes: Budget,
    regexes: HashMap<String, Regex>,
}

impl<'a> Decoder<'a> {
    pub(super) fn new(settings: &'a Settings) -> Self {
        let limits = &settings.options.limits;
        Self {
            settings,
            match_entries: limits.budget(Limit::MatchEntries),
            routes: limits.budget(Limit::Routes),
            policies: limits.budget(Limit::Policies),
            regex_bytes: limits.budget(Limit::TotalRegexBytes),
            regexes: HashMap::default(),
        }
    }

    /// A `DiscoveryResponse`, with its resources apart.
    pub(super) fn response(&self, bytes: &[u8]) -> Result<(pb::discovery::DiscoveryResponse, Vec<pb::Any>)> {
        const RESOURCES_TAG: u32 = 2;
        let (response, resources) = self.decode_around(bytes, RESOURCES_TAG)?;
        Ok((response, each("resources", resources, |bytes| Ok(prost::Message::decode(bytes)?))?))
    }

    /// A fresh count, for a limit that applies to each thing alone.
    fn budget(&self, limit: Limit) -> Budget {
        self.settings.options.limits.budget(limit)
    }

    fn decode<T: prost::Message + Default>(&self, bytes: &[u8]) -> Result<T> {
        let mut message = T::default();
        wire::merge(&mut message, bytes, &mut self.budget(Limit::MessageFields))?;
        Ok(message)
    }

    /// Decodes a message, but leaves the field numbered `tag` as bytes, one slice for each element.
    fn decode_around<'b, T: prost::Message + Default>(&self, bytes: &'b [u8], tag: u32) -> Result<(T, Vec<&'b [u8]>)> {
        wire::decode_around(bytes, tag, self.budget(Limit::MessageFields))
    }
}

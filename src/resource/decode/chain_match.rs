//! `FilterChainMatch` (gRFC A36).

use super::matcher::ip_range;
use super::{Decoder, Locate, Result, each, invalid, reject_if_set};
use crate::chain::{ChainMatch, MatchStep, Value};
use crate::resource::pb::core::CidrRange;
use crate::resource::pb::listener::FilterChainMatch;
use crate::resource::pb::listener::filter_chain_match::ConnectionSourceType;

impl Decoder<'_> {
    pub(super) fn chain_match(
        &mut self,
        message: FilterChainMatch,
        inspects_tls: bool,
    ) -> Result<ChainMatch> {
        reject_if_set(&[
            ("address_suffix", !message.address_suffix.is_empty()),
            ("suffix_len", message.suffix_len.is_some()),
        ])?;
        let listed = message.prefix_ranges.len()
            + message.direct_source_prefix_ranges.len()
            + message.source_prefix_ranges.len()
            + message.source_ports.len()
            + message.server_names.len()
            + message.application_protocols.len();
        self.match_entries.spend(listed)?;

        let mut entries = Vec::with_capacity(listed);
        let mut add_ranges = |step: MatchStep, field: &str, ranges: Vec<CidrRange>| {
            each(field, ranges, |range| {
                entries.push((step, Value::Range(ip_range(&range)?)));
                Ok(())
            })
        };
        add_ranges(
            MatchStep::Destination,
            "prefix_ranges",
            message.prefix_ranges,
        )?;
        add_ranges(
            MatchStep::DirectSource,
            "direct_source_prefix_ranges",
            message.direct_source_prefix_ranges,
        )?;
        add_ranges(
            MatchStep::Source,
            "source_prefix_ranges",
            message.source_prefix_ranges,
        )?;
        each("source_ports", message.source_ports, |port| {
            if !(1..=65535).contains(&port) {
                return invalid(format_args!("{port} is not between 1 and 65535"));
            }
            entries.push((MatchStep::SourcePort, Value::Port(port)));
            Ok(())
        })?;
        each("server_names", message.server_names, |name| {
            entries.push((MatchStep::ServerName, server_name(name, inspects_tls)?));
            Ok(())
        })?;
        each(
            "application_protocols",
            message.application_protocols,
            |name| {
                entries.push((MatchStep::ApplicationProtocol, name_value(name)?));
                Ok(())
            },
        )?;
        if !message.transport_protocol.is_empty() {
            let protocol = name_value(message.transport_protocol).at("transport_protocol")?;
            entries.push((MatchStep::TransportProtocol, protocol));
        }
        if let Some(port) = message.destination_port.filter(|port| port.value != 0) {
            entries.push((MatchStep::DestinationPort, Value::Port(port.value)));
        }
        match ConnectionSourceType::try_from(message.source_type) {
            Ok(ConnectionSourceType::Any) => {}
            Ok(kind) => {
                let is_local = kind == ConnectionSourceType::SameIpOrLoopback;
                entries.push((MatchStep::SourceType, Value::SameIpOrLoopback(is_local)));
            }
            Err(unknown) => return invalid(unknown).at("source_type"),
        }
        ChainMatch::new(entries)
            .or_else(|(step, value)| invalid(format_args!("{value} is listed twice")).at(step))
    }
}

fn server_name(mut name: String, inspects_tls: bool) -> Result<Value> {
    // Without inspection the name is never compared with a client's, so its form does not matter.
    if inspects_tls {
        let after_wildcard = name.strip_prefix("*.").unwrap_or(&name);
        if after_wildcard.contains('*') {
            return invalid(format_args!(
                "{name:?}: a wildcard must be the whole first label"
            ));
        }
        name.make_ascii_lowercase();
    }
    name_value(name)
}

fn name_value(name: String) -> Result<Value> {
    // The most that SNI or ALPN can carry.
    const MAX_BYTES: usize = 255;
    if name.len() > MAX_BYTES {
        return invalid(format_args!("it is longer than {MAX_BYTES} bytes"));
    }
    Ok(Value::Name(name.into()))
}

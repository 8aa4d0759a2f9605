//! `FilterChainMatch` (gRFC A36).

use super::matcher::ip_range;
use super::{Decoder, Locate, Result, each, invalid, reject_if_set};
use crate::chain::{ChainMatch, MatchStep, Value};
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
        let ranges = [
            (
                MatchStep::Destination,
                "prefix_ranges",
                message.prefix_ranges,
            ),
            (
                MatchStep::DirectSource,
                "direct_source_prefix_ranges",
                message.direct_source_prefix_ranges,
            ),
            (
                MatchStep::Source,
                "source_prefix_ranges",
                message.source_prefix_ranges,
            ),
        ];
        let listed = ranges
            .iter()
            .map(|(.., ranges)| ranges.len())
            .sum::<usize>()
            + message.source_ports.len()
            + message.server_names.len()
            + message.application_protocols.len();
        self.match_entries.spend(listed)?;

        let mut entries = Vec::with_capacity(listed);
        for (step, field, ranges) in ranges {
            each(field, ranges, |range| {
                ip_range(&range).map(|range| entries.push((step, Value::Range(range))))
            })?;
        }
        each("source_ports", message.source_ports, |port| {
            if !(1..=65535).contains(&port) {
                return invalid(format_args!("{port} is not between 1 and 65535"));
            }
            entries.push((MatchStep::SourcePort, Value::Port(port)));
            Ok(())
        })?;
        each("server_names", message.server_names, |mut name| {
            if inspects_tls {
                if name.strip_prefix("*.").unwrap_or(&name).contains('*') {
                    return invalid(format_args!(
                        "{name:?}: a wildcard must be the whole first label"
                    ));
                }
                name.make_ascii_lowercase();
            }
            entries.push((MatchStep::ServerName, name_value(name)?));
            Ok(())
        })?;
        each(
            "application_protocols",
            message.application_protocols,
            |name| {
                name_value(name).map(|name| entries.push((MatchStep::ApplicationProtocol, name)))
            },
        )?;
        if !message.transport_protocol.is_empty() {
            entries.push((
                MatchStep::TransportProtocol,
                name_value(message.transport_protocol).at("transport_protocol")?,
            ));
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

fn name_value(name: String) -> Result<Value> {
    // The most that SNI or ALPN can carry.
    const MAX_BYTES: usize = 255;
    if name.len() > MAX_BYTES {
        return invalid(format_args!("it is longer than {MAX_BYTES} bytes"));
    }
    Ok(Value::Name(name.into()))
}

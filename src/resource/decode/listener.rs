//! `Listener` and `FilterChain` (gRFC A36).

use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;

use super::{Decoder, Locate, Result, each, invalid, reject_if_set};
use crate::chain::{BuildError, Table};
use crate::limits::Limit;
use crate::policy::HttpSettings;
use crate::resource::model::ListenerParts;
use crate::resource::pb::listener::{filter, listener_filter};
use crate::resource::{FilterChain, Inspection, Listener, pb};
use crate::tls::ChainTls;

const FILTER_CHAINS_TAG: u32 = 3;
/// Envoy's default for `listener_filters_timeout`.
const INSPECTION_TIMEOUT: Duration = Duration::from_secs(15);

/// Settings already decoded, by their encoding. Most chains of a large Listener have the same ones.
struct Shared<T> {
    by_bytes: HashMap<Vec<u8>, usize>,
    distinct: Vec<Arc<T>>,
}

impl<T> Shared<T> {
    fn new() -> Self {
        Self { by_bytes: HashMap::default(), distinct: Vec::new() }
    }

    fn get(&mut self, bytes: Vec<u8>, decode: impl FnOnce(&[u8]) -> Result<T>) -> Result<Arc<T>> {
        let index = match self.by_bytes.entry(bytes) {
            Entry::Occupied(known) => *known.get(),
            Entry::Vacant(new) => {
                self.distinct.push(Arc::new(decode(new.key())?));
                *new.insert(self.distinct.len() - 1)
            }
        };
        Ok(self.distinct[index].clone())
    }
}

impl Decoder<'_> {
    pub(in crate::resource) fn listener(mut self, bytes: &[u8]) -> Result<Listener> {
        let (mut message, mut encoded_chains) =
            self.decode_around::<pb::listener::Listener>(bytes, FILTER_CHAINS_TAG)?;
        let (mut address, mut inspection) = (None, None);
        if message.api_listener.is_some() {
            // It is for clients, so it is valid but fails every server's address check.
            (encoded_chains, message.default_filter_chain) = (Vec::new(), None);
        } else {
            reject_if_set(&[
                ("use_original_dst", message.use_original_dst.is_some_and(|flag| flag.value)),
                ("filter_chain_matcher", message.filter_chain_matcher.is_some()),
                ("fcds_config", message.fcds_config.is_some()),
            ])?;
            inspection = self.inspection(&message)?;
            address = Some(socket_address(message.address).at("address")?);
            if encoded_chains.is_empty() && message.default_filter_chain.is_none() {
                return invalid("it is empty, and there is no default_filter_chain").at("filter_chains");
            }
        }
        self.budget(Limit::FilterChains).spend(encoded_chains.len()).at("filter_chains")?;

        let (mut http, mut tls) = (Shared::new(), Shared::new());
        let mut matchers = Vec::with_capacity(encoded_chains.len());
        let chains = each("filter_chains", encoded_chains, |bytes| {
            let mut chain: pb::listener::FilterChain = self.decode(bytes)?;
            let matcher = chain.filter_chain_match.take().unwrap_or_default();
            matchers.push(self.chain_match(matcher, inspection.is_some()).at("filter_chain_match")?);
            self.chain(chain, &mut http, &mut tls)
        })?;
        let default_chain = message.default_filter_chain.map(|chain| self.chain(chain, &mut http, &mut tls));
        let default_chain = default_chain.transpose().at("default_filter_chain")?;
        let (distinct_http, distinct_tls) = (http.distinct, tls.distinct);

        let table = match Table::build(&matchers, self.budget(Limit::TableEntries)) {
            Ok(table) => table,
            Err(BuildError::TooLarge(exceeded)) => return Err(exceeded).at("filter_chains"),
            Err(BuildError::Duplicate { first, second }) => {
                let names = (&chains[second].name, &chains[first].name);
                return invalid(format_args!(
                    "chain {:?} duplicates a combination of values that filter_chains[{first}] {:?} matches",
                    names.0, names.1
                ))
                .at(format_args!("filter_chains[{second}].filter_chain_match"));
            }
        };
        let name = message.name;
        Ok(Listener::new(ListenerParts {
            name,
            address,
            inspection,
            chains,
            matchers,
            default_chain,
            table,
            distinct_http,
            distinct_tls,
        }))
    }

    fn inspection(&self, listener: &pb::listener::Listener) -> Result<Option<Inspection>> {
        each("listener_filters", &listener.listener_filters, |filter| match &filter.config_type {
            Some(listener_filter::ConfigType::TypedConfig(any))
                if pb::type_name(&any.type_url) == pb::TLS_INSPECTOR =>
            {
                if !self.settings.options.tls_inspector {
                    return invalid(
                        "gRFC A36 allows no listener filter; ValidatorBuilder::tls_inspector accepts this one",
                    );
                }
                reject_if_set(&[("filter_disabled", filter.filter_disabled.is_some())])
            }
            _ => invalid(format_args!("the listener filter {:?} is not supported", filter.name)),
        })?;
        if listener.listener_filters.is_empty() {
            return Ok(None);
        }
        let timeout = match listener.listener_filters_timeout.map(|t| (u64::try_from(t.seconds), t.nanos)) {
            None => INSPECTION_TIMEOUT,
            Some((Ok(0), 0)) => Duration::MAX,
            Some((Ok(seconds), nanos @ 0..1_000_000_000)) => Duration::new(seconds, nanos.unsigned_abs()),
            Some(_) => return invalid("it is not a positive duration").at("listener_filters_timeout"),
        };
        Ok(Some(Inspection { timeout, continue_on_timeout: listener.continue_on_listener_filters_timeout }))
    }

    fn chain(
        &mut self,
        mut chain: pb::listener::FilterChain,
        http: &mut Shared<HttpSettings>,
        tls: &mut Shared<ChainTls>,
    ) -> Result<FilterChain> {
        reject_if_set(&[("use_proxy_proto", chain.use_proxy_proto.is_some_and(|flag| flag.value))])?;
        let mut managers = each("filters", chain.filters.drain(..), |filter| match filter.config_type {
            _ if filter.name.is_empty() => invalid("it is empty").at("name"),
            Some(filter::ConfigType::TypedConfig(any)) if pb::type_name(&any.type_url) == pb::HCM => Ok(any.value),
            Some(filter::ConfigType::TypedConfig(any)) => {
                invalid(format_args!("{:?} is not supported; only HttpConnectionManager is", any.type_url))
                    .at("typed_config")
            }
            _ => None.at("typed_config"),
        })?;
        let Some(manager) = managers.pop().filter(|_| managers.is_empty()) else {
            return invalid("there must be exactly one, an HttpConnectionManager").at("filters");
        };
        let http = http.get(manager, |bytes| self.http_settings(bytes)).at("filters[0].typed_config")?;
        let tls = chain.transport_socket.map(|socket| {
            tls.get(super::tls::context_bytes(socket)?, |bytes| self.chain_tls(bytes)).at("typed_config")
        });
        Ok(FilterChain { name: chain.name.into(), tls: tls.transpose().at("transport_socket")?, http })
    }
}

fn socket_address(address: Option<pb::core::Address>) -> Result<(String, Option<u16>)> {
    use pb::core::socket_address::{PortSpecifier, Protocol};
    let Some(pb::core::address::Address::SocketAddress(socket)) = address.and_then(|address| address.address) else {
        return None.at("socket_address");
    };
    if socket.address.is_empty() {
        return invalid("it is empty").at("socket_address.address");
    }
    if socket.protocol != Protocol::Tcp as i32 {
        return invalid("only TCP is supported").at("socket_address.protocol");
    }
    let port = match socket.port_specifier {
        Some(PortSpecifier::NamedPort(_)) => return invalid("use port_value").at("socket_address.named_port"),
        Some(PortSpecifier::PortValue(port)) => {
            Some(u16::try_from(port).map_err(|_| format!("{port} is above 65535")).at("socket_address.port_value")?)
        }
        None => None,
    };
    Ok((socket.address, port))
}
